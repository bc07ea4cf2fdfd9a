"""The photos of a burst differ too much for their thumbnails to tell, and too little to test a model on one another."""

import numpy as np
import torch
import torch.nn.functional as F

from nanovicis.datasets.duplicates import TrainedOn
from nanovicis.datasets.feature_cache import Cache, Images
from nanovicis.datasets.listing import Files
from nanovicis.distributed import leave_out
from nanovicis.files import UserError
from nanovicis.networks.frozen import Frozen

PROBES = 300  # held-out photos by which the usual distance to another class is measured


def without_bursts(held_out: Files, listed: Files, seen: TrainedOn, frozen: Frozen, cache: Cache) -> Files:
    """Two photos of a class are near-duplicates if their unit features are nearer than half the median distance from a
    photo to the nearest one of another class. A held-out one goes if the other was seen, or comes earlier."""
    if len(seen.digests):
        listed = cache.read(listed)
    is_seen, rows = np.isin(listed.digests, seen.digests), held_out.rows()
    images = Images(listed.keeping(np.union1d(rows, np.flatnonzero(is_seen))), frozen, cache)
    order = images.rows[np.lexsort([listed.digests[images.rows], ~is_seen[images.rows]])]  # those seen come first
    features = F.normalize(frozen.last_layer(images.features(order)), dim=1)
    classes = torch.from_numpy(np.unique(images.files.labels()[order], return_inverse=True)[1])
    asked = torch.from_numpy(np.flatnonzero(~is_seen[order]))
    probes = asked[:PROBES]
    gaps = torch.cdist(features[probes], features).masked_fill(classes[probes, None] == classes, torch.inf)
    limit = (gaps.amin(1).median() / 2).nan_to_num(posinf=0)

    bursts: list[int] = []
    for label in classes[asked].unique():
        these, those = asked[classes[asked] == label], torch.where(classes == label)[0]
        is_near = (torch.cdist(features[these], features[those]) < limit) & (those < these[:, None])
        bursts += order[these[is_near.any(1)].numpy()].tolist()
    leave_out([listed.path(row) for row in bursts], "photo(s) of bursts from the score")
    files = held_out.keeping(np.setdiff1d(rows, bursts))
    if bursts and sum(len(some) > 1 for some in files.classes.values()) < 2:
        raise UserError(
            f"The held-out photos of {listed.root} are nearly the same as others of their class, as in a burst, so a "
            "score would say nothing: add different photos, or pass --keep-bursts if they are."
        )
    return files
