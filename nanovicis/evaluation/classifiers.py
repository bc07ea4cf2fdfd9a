"""Judges: they name the class, or the attributes, of generated pictures. They take no part in training."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanovicis.datasets.attributes import UNKNOWN
from nanovicis.datasets.concept_tree import imagenet_classes
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.folders import Files
from nanovicis.datasets.images import to_pil
from nanovicis.networks.dinov2 import Classifier
from nanovicis.networks.frozen import Frozen

JUDGES = {"base": "google/vit-base-patch16-224", "large": "timm/vit_large_patch16_224.augreg_in21k_ft_in1k"}
PLENTY = 30_000  # photos that a linear probe is fitted on


class Judge(NamedTuple):
    name: str
    label: Callable[[Tensor], np.ndarray]  # uint8 pictures (B, 3, H, W) -> classes (B,), or attributes (B, attributes)
    has_seen_queries: bool = False  # then it cannot tell how well it reads real photos


def imagenet_judge(name: str, frozen: Frozen) -> Judge:
    """A published classifier's first choice among all 1,000 classes."""
    name = JUDGES.get(name, name)
    classifier = Classifier(name).to(frozen.device)
    wnids = np.array(list(imagenet_classes().values()))

    def label(pictures: Tensor) -> np.ndarray:
        with frozen.compute.autocast(classifier.width):
            return wnids[classifier(pictures).argmax(1).cpu().numpy()]

    return Judge(name, label)


def linear_probe(features: Tensor, labels: np.ndarray) -> Callable[[Tensor], np.ndarray]:
    """Ridge regression to one-hot classes, each of which weighs the same. Leave-one-out error chooses the penalty."""
    classes, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    shares = torch.from_numpy(counts.mean() / counts[places])[:, None]
    mean = (shares * features).mean(0)

    def inputs(features: Tensor) -> Tensor:
        return F.pad(features - mean, (0, 1), value=1)

    x, y = inputs(features), F.one_hot(torch.from_numpy(places)).double()
    gram = x.T @ (shares * x)
    penalty = torch.eye(len(gram)) * gram.diag()[:-1].mean().clamp(min=1e-9)
    penalty[-1, -1] = 0  # none on the bias

    def fit(ridge: float) -> tuple[float, Tensor]:
        influence = shares * x @ torch.linalg.inv(gram + ridge * penalty)
        weights = influence.T @ y
        leverage = (influence * x).sum(1, keepdim=True)
        return float(((y - x @ weights) / (1 - leverage)).square().sum()), weights

    _, weights = min(map(fit, [0.01, 0.1, 1.0, 10.0]), key=lambda fitted: fitted[0])
    return lambda features: classes[(inputs(features) @ weights).argmax(1).numpy()]


def linear_judge(files: Files, labels: np.ndarray, frozen: Frozen, cache: Cache, are_held_out: bool) -> Judge:
    """For a user's own classes or attributes: a linear probe of the encoder's features for each column of `labels`."""
    each = max(10, PLENTY // len(files.classes))
    images = Images(files.only({label: rows[:each] for label, rows in files.classes.items()}), frozen, cache)
    probes = []
    for column in labels.reshape(len(labels), -1).T:
        rows = images.rows[column[images.rows] != UNKNOWN]
        rows = rows if len(rows) else images.rows  # it then always says UNKNOWN
        probes.append(linear_probe(images.features(rows), column[rows]))

    def label(pictures: Tensor) -> np.ndarray:
        features = frozen.features(frozen.encoder.read(to_pil(pictures))).cpu()
        return np.stack([probe(features) for probe in probes], axis=1).reshape(-1, *labels.shape[1:])

    teachers = "held-out photos, for want of others" if are_held_out else "training photos"
    return Judge(f"a linear probe of the encoder's features, fitted on the {teachers}", label, are_held_out)
