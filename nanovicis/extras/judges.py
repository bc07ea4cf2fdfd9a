"""Judges that are fitted on a user's own classes or attributes. They take no part in training."""

import inspect
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanovicis.datasets.attributes import UNKNOWN, Values, label_rows
from nanovicis.datasets.feature_cache import Cache, Images, hashed
from nanovicis.datasets.images import read_images, to_pil
from nanovicis.datasets.listing import Files
from nanovicis.distributed import progress
from nanovicis.evaluation.judges import Judge
from nanovicis.networks.base import Weights

PLENTY = 30_000  # photos that a judge is fitted on
SMALL, SIDE = 64, 32  # pictures of up to SMALL px are judged by a CNN, which sees them at SIDE px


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


def linear_judge(images: Images, labels: np.ndarray) -> Callable[[Tensor], np.ndarray]:
    """A linear probe of the encoder's features for each column of `labels` (rows, columns)."""
    frozen, probes = images.frozen, []
    for column in labels.T:
        known = column != UNKNOWN if (column != UNKNOWN).any() else slice(None)  # else it always says UNKNOWN
        probes.append(linear_probe(images.features(images.rows[known]), column[known]))

    def label(pictures: Tensor) -> np.ndarray:
        features = frozen.features(frozen.encoder.read(to_pil(pictures))).cpu()
        return np.stack([probe(features) for probe in probes], axis=1)

    return label


def cnn_judge(files: Files, labels: np.ndarray, size: int, cache: Cache) -> Callable[[Tensor], np.ndarray]:
    """A small CNN, which shares nothing with the model. Each value of a column of `labels` weighs the same."""
    rows, truths = files.rows(), torch.from_numpy(labels)
    counts = (truths.amax(0) + 1).clamp(min=1).tolist()
    steps = int(np.clip(len(rows) // 2, 30, 1500))
    torch.manual_seed(0)
    cnn = nn.Sequential()
    for inputs, outputs in (3, 32), (32, 64), (64, 128):
        cnn.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
    cnn.extend([nn.Flatten(), nn.Dropout(0.3), nn.Linear(128 * (SIDE // 8) ** 2, sum(counts))])

    def resized(pictures: Tensor) -> Tensor:
        return read_images(to_pil(pictures), SIDE)

    def logits(pictures: Tensor) -> tuple[Tensor, ...]:
        return cnn(pictures / 127.5 - 1).split(counts, dim=1)

    @torch.enable_grad()
    def fit() -> Weights:
        pictures = resized(read_images((files[row] for row in rows), min(size, SIDE)))  # no sharper than samples
        sizes = [torch.bincount(x[x != UNKNOWN], minlength=n) for x, n in zip(truths.T, counts, strict=True)]
        adam = torch.optim.AdamW(cnn.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 2e-3, steps)
        for _ in progress(range(steps), "fitting the judge"):
            batch = torch.randint(len(pictures), (64,))
            every = logits(pictures[batch])  # never mirrored: left and right may be the values to tell
            losses = [
                F.cross_entropy(guess, truth, 1 / size.clamp(min=1), ignore_index=UNKNOWN).nan_to_num()
                for guess, truth, size in zip(every, truths[batch].T, sizes, strict=True)
            ]
            torch.stack(losses).sum().backward()
            adam.step()
            adam.zero_grad()
            schedule.step()
        return cnn.state_dict()

    recipe = inspect.getsource(cnn_judge), size, files.keys[rows].tolist(), labels.tolist()
    cnn.load_state_dict(cache.remembered(f"judge-{hashed(*recipe)}", fit))
    cnn.eval().requires_grad_(False)
    return lambda pictures: np.stack([guess.argmax(1) for guess in logits(resized(pictures))], axis=1)


def fitted_judge(listed: Files, held_out: Images, values: Values | None) -> Judge:
    """Of classes, or of attributes with these `values`. It learns from the `listed` photos that are not being scored,
    if they show all that it must tell apart. The encoder misreads small drawn pictures, so a CNN judges those."""
    frozen, cache = held_out.frozen, held_out.cache
    files = cache.read(listed)
    files = files.keeping(~np.isin(files.digests, files.digests[held_out.rows]))
    if are_held_out := not files.classes or not (values or held_out.classes.keys() <= files.classes.keys()):
        files = held_out.files
    labels = label_rows(values, files) if values else files.labels()
    each = max(10, PLENTY // len(files.classes))
    files = files.only({label: rows[:each] for label, rows in files.classes.items()})
    size, names = frozen.config.image_size, None
    images = None if size <= SMALL else Images(files, frozen, cache)
    labels = labels[images.rows if images else files.rows()]
    if labels.ndim == 1:
        names, places = np.unique(labels, return_inverse=True)
        labels = places[:, None]
    judge = linear_judge(images, labels) if images else cnn_judge(files, labels, size, cache)
    kind = "a linear probe of the encoder's features" if images else "a small CNN"
    teachers = "held-out photos, for want of others" if are_held_out else "training photos"
    label = judge if names is None else lambda pictures: names[judge(pictures)[:, 0]]
    return Judge(f"{kind}, fitted on the {teachers}", label, are_held_out)
