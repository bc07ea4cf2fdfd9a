"""Finding the training photos of a checkpoint that keeps too little of them: an export, or one of format 1 or 2."""

import hashlib
import itertools
import os
import re
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from nanovicis.checkpoint import Checkpoint
from nanovicis.datasets.feature_cache import Cache
from nanovicis.datasets.folders import list_classes, list_images, splits_of, walk
from nanovicis.datasets.listing import Entry, Files
from nanovicis.distributed import on_rank0
from nanovicis.files import UserError


def trained_by_name(files: Files, has_val: bool) -> tuple[Files, str]:
    """The part of a folder that format 1 trained on, and its fingerprint. File names decided the split."""
    kept = []
    fingerprint = hashlib.sha256()
    base = splits_of(files).get("train", "")
    for _, group in itertools.groupby(files.rows().tolist(), lambda row: files.names[row].rpartition(b"/")[0]):
        rows = list(group)
        training = [row for row in rows if zlib.crc32(files.names[row].rpartition(b"/")[2]) % 5]
        rows = rows if has_val or len(training) < 3 else training
        for start in range(0, len(rows), 512):
            paths = [os.fsdecode(files.names[row]) for row in rows[start : start + 512]]
            sizes = [(path.stat().st_size,) if path.exists() else () for path in map(files.root.joinpath, paths)]
            fingerprint.update(ascii([[path.removeprefix(base) for path in paths], sizes]).encode())
        kept += rows
    return files.keeping(np.array(kept, int)), fingerprint.hexdigest()


def find_seen_photos(checkpoint: Checkpoint, folders: list[Path], cache: Cache) -> None:
    """An export keeps no thumbnails of its photos, so they are made again from those files that are still there."""

    def training_split(folder: Path) -> Files:
        if checkpoint.kind == "Transformations" and checkpoint.fingerprint:  # each before, then its after
            pairs: dict[str, list[str]] = {}
            for path in walk(folder):
                pairs.setdefault(re.sub(r"(?i)_(before|after)\.\w+$", "", path), []).append(path)
            return Files(folder, [Entry(pair[side]) for pair in pairs.values() for side in (-1, 0)])
        if checkpoint.dataset not in ("folder", "animals", "imagenet"):
            return list_images(folder)
        files = Files(folder, list_classes(folder, nested=checkpoint.dataset != "imagenet")).of_split("train")
        return files.of_classes(filter(None, files.classes)) if checkpoint.fingerprint else files

    listings = []
    for folder in {folder.resolve(): folder for folder in folders}.values():
        with suppress(UserError):
            listings.append(cache.read(on_rank0(partial(training_split, folder))))
    match_fingerprint(checkpoint, listings)
    for files in listings:
        checkpoint.seen = checkpoint.seen.adding(files.keeping(np.isin(files.digests, checkpoint.seen.digests)))


def match_fingerprint(checkpoint: Checkpoint, listings: list[Files]) -> None:
    """Format 1 kept only a fingerprint of its photos' names and sizes. Give it those of the listing that has it."""
    fingerprint, checkpoint.fingerprint = checkpoint.fingerprint, None
    if not fingerprint:
        return
    for files, has_val in itertools.product(listings, [True, False]):
        trained, found = trained_by_name(files, has_val)
        if found == fingerprint:
            checkpoint.seen = checkpoint.seen.adding(trained)
            if checkpoint.training:
                checkpoint.training.photos = trained.record()
            return
    checkpoint.seen = replace(checkpoint.seen, incomplete=True)
    for files in listings:  # its rule by name is all that is left
        checkpoint.seen = checkpoint.seen.adding(trained_by_name(files, has_val=False)[0])
