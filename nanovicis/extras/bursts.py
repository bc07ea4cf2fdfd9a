"""The photos of a burst differ too much for their thumbnails to tell, and too little to test a model on one another."""

import numpy as np
import torch

from nanovicis.datasets.duplicates import TrainedOn
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.listing import Files
from nanovicis.distributed import leave_out
from nanovicis.files import UserError
from nanovicis.networks.frozen import Frozen

SAMPLE = 200  # photos of a class by which its usual distance is measured


def without_bursts(held_out: Files, listed: Files, seen: TrainedOn, frozen: Frozen, cache: Cache) -> Files:
    """Two photos of a class are of one burst if their unit features are nearer than a third of the class's median
    distance. A held-out one goes if the other was seen, or comes earlier. A table's class is a set of equal rows."""
    if len(seen.digests):
        listed = cache.read(listed)
    is_seen, rows = np.isin(listed.digests, seen.digests), held_out.rows()
    images = Images(listed.keeping(np.union1d(rows, np.flatnonzero(is_seen))), frozen, cache)

    classes = []  # in each, those that were seen come first, and copies count once
    for some in (some for label, some in images.classes.items() if label):
        some = some[np.unique(listed.digests[some], return_index=True)[1]]
        classes += [some[np.argsort(~is_seen[some], kind="stable")]] if len(some) > 1 else []
    scales = np.array([torch.pdist(images.last_layer(some[:SAMPLE])).median().item() for some in classes])
    if classes:  # a class that is all one burst has no such scale, so none is taken as far below the usual one
        scales = scales.clip(min=np.median(scales.repeat(list(map(len, classes)))) / 2)

    bursts: list[int] = []
    for some, scale in zip(classes, scales, strict=True):
        features, asked = images.last_layer(some), np.flatnonzero(~is_seen[some])
        is_near = (torch.cdist(features[asked], features) < scale / 3).numpy()
        bursts += some[asked[(is_near & (np.arange(len(some)) < asked[:, None])).any(1)]].tolist()
    leave_out([listed.path(row) for row in bursts], "photo(s) of bursts from the score")
    files = held_out.keeping(np.setdiff1d(rows, bursts))
    is_used_up = sum(len(some) > 1 for some in files.classes.values()) < 2
    if is_used_up and 2 * len(bursts) > len(rows):  # with few bursts, the classes were that small before
        raise UserError(
            f"The held-out photos of {listed.root} are nearly the same as others of their class, as in a burst, so a "
            "score would say nothing: add different photos, or pass --keep-bursts if they are."
        )
    return files
