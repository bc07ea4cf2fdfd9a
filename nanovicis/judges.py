"""Name the class of a generated photo. Judges score results and take no part in training."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.hierarchy import imagenet_classes
from nanovicis.images import read_images, to_pil
from nanovicis.pretrained import Classifier

JUDGES = {"base": "google/vit-base-patch16-224", "large": "timm/vit_large_patch16_224.augreg_in21k_ft_in1k"}


class ImageNetJudge:
    """A published classifier's first choice among all 1,000 classes."""

    def __init__(self, name: str, trials: Any, frozen: Any):
        self.name, self.trials, self.frozen = JUDGES.get(name, name), trials, frozen
        self.known: dict[int, str] = {}

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier(self.name).to(self.frozen.device)

    def pictures(self, pictures: Tensor) -> list[str]:
        return self.classifier.name(pictures.to(self.frozen.device))

    def queries(self, rows: list[int]) -> list[str]:
        """Real queries, at the size of generated pictures: the best that a generator could score."""
        if new := sorted(set(rows) - set(self.known)):
            pictures = self.trials.queries.pictures(new, self.frozen.config.image_size)
            self.known.update(zip(new, self.pictures(pictures), strict=True))
        return [self.known[row] for row in rows]


class NearestMeanJudge:
    """For a user's own classes: the one whose held-out photos have the nearest mean feature."""

    name = "the nearest class mean of the encoder's features"

    def __init__(self, trials: Any, frozen: Any):
        self.trials, self.frozen, self.classes = trials, frozen, list(trials.photos.classes)
        self.sums = torch.stack([trials.photos.features[rows].sum(0) for rows in trials.photos.classes.values()])
        self.labels = trials.photos.files.labels()

    def nearest(self, feature: Tensor, sums: Tensor) -> str:
        return self.classes[int(F.cosine_similarity(feature[None], sums).argmax())]

    def pictures(self, pictures: Tensor) -> list[str]:
        resized = read_images(to_pil(pictures), self.frozen.config.encoder_size).to(self.frozen.device)
        return [self.nearest(feature, self.sums) for feature in self.frozen.encoder.encode(resized).cpu()]

    def queries(self, rows: list[int]) -> list[str]:
        found = []
        for row, feature in zip(rows, self.trials.queries.features[rows], strict=True):
            sums = self.sums.clone()
            if self.trials.queries is self.trials.photos:  # a photo may not vote for itself
                sums[self.classes.index(self.labels[row])] -= feature
            found.append(self.nearest(feature, sums))
        return found


def make_judge(name: str, trials: Any, frozen: Any) -> ImageNetJudge | NearestMeanJudge:
    """The classifier if it knows every class of the tree, and otherwise the class means."""
    known = set(trials.tree.classes) <= set(imagenet_classes().values())
    return ImageNetJudge(name, trials, frozen) if known else NearestMeanJudge(trials, frozen)
