"""Name the class of a generated photo. Judges score results and take no part in training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.hierarchy import Tree, imagenet_classes
from nanovicis.images import read_images, to_pil
from nanovicis.pretrained import Classifier
from nanovicis.splits import distinct

JUDGES = {"base": "google/vit-base-patch16-224", "large": "timm/vit_large_patch16_224.augreg_in21k_ft_in1k"}


class ImageNetJudge:
    """A published classifier's first choice among all 1,000 classes."""

    def __init__(self, name: str, device: torch.device):
        self.name = JUDGES.get(name, name)
        self.classifier = Classifier(self.name).to(device)

    def __call__(self, pictures: Tensor, digests: Sequence[int] = ()) -> list[str]:
        return self.classifier.name(pictures)


class LinearJudge:
    """For a user's own classes: ridge regression from the encoder's features to one-hot labels."""

    def __init__(self, frozen: Any, images: Any, fitted_on: str):
        """Of the `images`, 1,000 a class are plenty."""
        self.frozen, self.name = frozen, f"a linear classifier of the encoder's features, fitted on {fitted_on}"
        self.classes, groups = list(images.classes), [rows[:1000] for rows in images.classes.values()]
        rows = np.concatenate(groups)
        features = images.features(rows).double()
        labels = torch.arange(len(groups)).repeat_interleave(torch.tensor(list(map(len, groups))))
        self.places = {digest: place for place, digest in enumerate(images.files.digests[rows].tolist())}
        self.mean = features.mean(0)
        self.x, y = self.inputs(features), F.one_hot(labels).double()
        gram = self.x.T @ self.x
        penalty = F.pad(
            gram.diag()[:-1].mean().clamp(min=1e-9).expand(len(gram) - 1), (0, 1)
        ).diag()  # none on the bias

        def fit(ridge: float) -> tuple[float, Tensor]:
            """The error with each photo left out in turn, which has a closed form, and the inverse that gives it."""
            inverse = torch.linalg.inv(gram + ridge * penalty)
            leverage = ((self.x @ inverse) * self.x).sum(1, keepdim=True)
            return float(((y - self.x @ (inverse @ (self.x.T @ y))) / (1 - leverage)).square().sum()), inverse

        _, self.inverse = min(map(fit, [0.01, 0.1, 1.0, 10.0]), key=lambda fitted: fitted[0])
        self.weights = self.inverse @ self.x.T @ y
        self.errors = y - self.x @ self.weights

    def inputs(self, features: Tensor) -> Tensor:
        return F.pad(features - self.mean, (0, 1), value=1)

    def __call__(self, pictures: Tensor, digests: Sequence[int] = ()) -> list[str]:
        """Real photos come with their `digests`, so that none votes for itself."""
        features = self.inputs(self.frozen.features(read_images(to_pil(pictures), self.frozen.encoder.size)).cpu())
        votes = features @ self.weights
        for i, digest in enumerate(digests):
            if (place := self.places.get(digest)) is not None:  # the fit without it, by Sherman and Morrison
                pull = self.inverse @ self.x[place]
                votes[i] -= (features[i] @ pull) / (1 - self.x[place] @ pull) * self.errors[place]
        return [self.classes[i] for i in votes.argmax(1).tolist()]


def make_judge(name: str, tree: Tree, held_out: Any, dataset: Any) -> ImageNetJudge | LinearJudge:
    """The published classifier if it knows every class of the tree, and otherwise a linear one."""
    frozen = held_out.frozen
    if set(tree.classes) <= set(imagenet_classes().values()):
        return ImageNetJudge(name, frozen.device)
    if files := dataset.listed("train"):
        files = distinct(files, without=np.append(held_out.files.digests[held_out.rows], 0))
        if set(held_out.classes) <= set(files.classes):
            return LinearJudge(frozen, type(held_out)(files, frozen, held_out.cache), "the training photos")
    return LinearJudge(frozen, held_out, "the held-out photos, for want of others")
