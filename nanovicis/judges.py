"""Name the class, or the attributes, of a generated photo. Judges score results and take no part in training."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.attributes import UNKNOWN, Attributes
from nanovicis.datasets import Dataset
from nanovicis.folders import Classes, Files
from nanovicis.frozen import Frozen, Images
from nanovicis.hierarchy import Tree, imagenet_classes
from nanovicis.images import to_pil
from nanovicis.pretrained import Classifier
from nanovicis.splits import Seen, unseen

JUDGES = {"base": "google/vit-base-patch16-224", "large": "timm/vit_large_patch16_224.augreg_in21k_ft_in1k"}
PLENTY = 1000  # photos of a class
CHUNK = 4096  # photos whose features are in memory at once


class ImageNetJudge:
    """A published classifier's first choice among all 1,000 classes."""

    def __init__(self, name: str, frozen: Frozen):
        self.name = JUDGES.get(name, name)
        self.compute = frozen.compute
        self.classifier = Classifier(self.name).to(frozen.device)

    def __call__(self, pictures: Tensor, digests: Sequence[int] = ()) -> list[str]:
        with self.compute.autocast(self.classifier.width):
            return self.classifier.name(pictures)


class Ridge:
    """Ridge regression from the encoder's features to one-hot classes, each of which weighs the same.

    It needs only sums over the photos, so its memory does not grow with them.
    """

    def __init__(self, images: Images, classes: Classes):
        self.images = images
        self.classes = list(classes)
        groups = [rows[:PLENTY] for rows in classes.values()]
        counts = torch.tensor(list(map(len, groups)))
        self.rows = np.concatenate(groups)
        self.labels = torch.arange(len(groups)).repeat_interleave(counts)
        self.shares = (counts.double().mean() / counts)[self.labels, None]  # each photo's weight
        self.places = {digest: place for place, digest in enumerate(images.files.digests[self.rows].tolist())}
        totals = [(self.shares[some] * images.features(self.rows[some])).sum(0) for some in self.chunks()]
        self.mean = torch.stack(totals).sum(0) / len(self.rows)

        width = images.frozen.config.feature_dim + 1
        gram = torch.zeros(width, width, dtype=torch.float64)
        sums = torch.zeros(len(groups), width, dtype=torch.float64)  # of each class's inputs
        for some in self.chunks():
            x = self.inputs(images.features(self.rows[some]))
            gram += x.T @ (self.shares[some] * x)
            sums.index_add_(0, self.labels[some], self.shares[some] * x)
        penalty = torch.eye(width) * gram.diag()[:-1].mean().clamp(min=1e-9)
        penalty[-1, -1] = 0  # none on the bias

        def fit(ridge: float) -> float:
            """The error of some photos, each left out of the fit in turn."""
            self.inverse = torch.linalg.inv(gram + ridge * penalty)
            self.weights = self.inverse @ sums.T
            some = np.arange(0, len(self.rows), 1 + len(self.rows) // (4 * CHUNK))
            errors = (self.left_out(part)[1] for part in np.array_split(some, 8) if len(part))
            return sum(float(error.square().sum()) for error in errors)

        fit(min([0.01, 0.1, 1.0, 10.0], key=fit))

    def chunks(self) -> Iterator[slice]:
        return (slice(start, start + CHUNK) for start in range(0, len(self.rows), CHUNK))

    def inputs(self, features: Tensor) -> Tensor:
        return F.pad(features.double() - self.mean, (0, 1), value=1)

    def left_out(self, places: np.ndarray) -> tuple[Tensor, Tensor]:
        """Each photo's pull on the fit, and its error in a fit without it, by Sherman and Morrison."""
        x = self.inputs(self.images.features(self.rows[places]))
        pull = self.shares[places] * x @ self.inverse
        errors = F.one_hot(self.labels[places], len(self.classes)) - x @ self.weights
        return pull, errors / (1 - (pull * x).sum(1, keepdim=True))

    def __call__(self, features: Tensor, digests: Sequence[int] = ()) -> list[str]:
        """Real photos come with their `digests`, so that none votes for itself."""
        x = self.inputs(features)
        votes = x @ self.weights
        if known := [i for i, digest in enumerate(digests) if digest in self.places]:
            pull, errors = self.left_out(np.array([self.places[digests[i]] for i in known]))
            votes[known] -= (x[known] * pull).sum(1, keepdim=True) * errors
        return [self.classes[i] for i in votes.argmax(1).tolist()]


def features_of(pictures: Tensor, frozen: Frozen) -> Tensor:
    return frozen.features(frozen.encoder.read(to_pil(pictures))).cpu()


def teaching_files(dataset: Dataset, held_out: Images) -> Files | None:
    """The photos of the training folder that are not being scored, if it has any."""
    with suppress(ValueError):
        files = unseen(dataset.read("train"), Seen().adding(held_out.files), dataset.cache)
        return files if files.classes else None
    return None


def teachers(files: Files | None, held_out: Images) -> tuple[Images, str]:
    """The images that a linear judge is fitted on, and its name."""
    name = "a linear classifier of the encoder's features, fitted on"
    if files is None:
        return held_out, f"{name} the held-out photos, for want of others"
    some = files.only({label: rows[:PLENTY] for label, rows in files.classes.items()})
    return Images(some, held_out.frozen, held_out.cache), f"{name} the training photos"


class LinearJudge:
    """For a user's own classes."""

    def __init__(self, dataset: Dataset, held_out: Images):
        files = teaching_files(dataset, held_out)
        images, self.name = teachers(files if files and set(held_out.classes) <= set(files.classes) else None, held_out)
        self.ridge = Ridge(images, images.classes)

    def __call__(self, pictures: Tensor, digests: Sequence[int] = ()) -> list[str]:
        return self.ridge(features_of(pictures, self.ridge.images.frozen), digests)


class AttributeJudge:
    """For a table: a linear classifier of each attribute. It gives labels (pictures, attributes)."""

    def __init__(self, dataset: Dataset, held_out: Images):
        self.images, self.name = teachers(teaching_files(dataset, held_out), held_out)
        table = dataset.concepts(self.images.files)
        assert isinstance(table, Attributes)
        self.ridges = []
        for column in table.labels.T:
            classes = {str(value): np.flatnonzero(column == value) for value in np.unique(column) if value != UNKNOWN}
            self.ridges.append(Ridge(self.images, classes) if classes else None)

    def __call__(self, pictures: Tensor, digests: Sequence[int] = ()) -> np.ndarray:
        features = features_of(pictures, self.images.frozen)
        columns = [ridge(features, digests) if ridge else [UNKNOWN] * len(features) for ridge in self.ridges]
        return np.array([list(map(int, column)) for column in columns]).T


def make_judge(name: str, tree: Tree, held_out: Images, dataset: Dataset) -> ImageNetJudge | LinearJudge:
    """The published classifier if it knows every class of the tree, and otherwise a linear one."""
    if set(tree.classes) <= set(imagenet_classes().values()):
        return ImageNetJudge(name, held_out.frozen)
    return LinearJudge(dataset, held_out)
