"""What a new run reads off its training images before VICIS trains. No label takes part."""

import numpy as np

from nanovicis.datasets.feature_cache import Cache, Images, hashed
from nanovicis.datasets.listing import Files
from nanovicis.distributed import on_rank0
from nanovicis.networks.base import Weights
from nanovicis.networks.frozen import Frozen

FIT_PHOTOS = 20_000  # the most that anything is fitted on


def some_rows(files: Files) -> np.ndarray:
    return np.random.default_rng(0).permutation(files.rows())[:FIT_PHOTOS]


def fit_statistics(frozen: Frozen, files: Files, cache: Cache) -> None:
    """The mean and deviation by which features of several layers are standardised."""
    features = Images(files, frozen, cache).features(some_rows(files))
    frozen.fitted |= {"mean": features.mean(0), "deviation": features.std(0).clamp(min=1e-3)}


def fit_autoencoder(frozen: Frozen, files: Files, cache: Cache) -> None:
    """The toy's, or a PCA. Rank 0 does it, and all ranks get its weights."""
    network = frozen.autoencoder
    rows = some_rows(files)
    features = Images(files, frozen, cache).features(rows) if frozen.retrieves else None

    def fit() -> Weights:
        network.fit(network.read(files[row] for row in rows).to(frozen.device) if features is None else features)
        return {name: tensor.cpu() for name, tensor in network.state_dict().items()}

    if hasattr(network, "fit_recipe"):  # the toy's fit is slow, so the cache keeps it
        network.load_state_dict(cache.remembered(f"fit-{hashed(network.fit_recipe(), files.keys[rows].tolist())}", fit))
    else:
        network.load_state_dict(on_rank0(fit))
