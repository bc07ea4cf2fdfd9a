"""A judge names the class, or the attributes, of generated pictures. It takes no part in training."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nanovicis.datasets.concept_tree import imagenet_classes
from nanovicis.networks.dinov2 import Classifier
from nanovicis.networks.frozen import Frozen

JUDGES = {"base": "google/vit-base-patch16-224", "large": "timm/vit_large_patch16_224.augreg_in21k_ft_in1k"}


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
