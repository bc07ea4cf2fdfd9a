"""The images of a run: which train and which are held out, with the frozen networks fitted and their outputs cached."""

import shlex
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from nanovicis import splits
from nanovicis.datasets import Dataset
from nanovicis.folders import Files
from nanovicis.frozen import Images
from nanovicis.run import Run
from nanovicis.runtime import on_first_rank, say


@dataclass(frozen=True)
class Data:
    dataset: Dataset  # as it serves the model that the run makes
    images: Images  # that train
    held_out: Images | None
    others: splits.Digests  # the photos of the training folder that do not train


def new_files(run: Run) -> Files:
    files = run.dataset.training()
    usable = run.dataset.trainable(files)
    if unused := textwrap.shorten(", ".join(sorted(set(files.classes) - set(usable.classes))), 500):
        say(f"Leaving out classes that are not in the tree, or have under {splits.FEWEST} images: {unused}")
    return usable


def others(dataset: Dataset, training: Files) -> splits.Digests:
    """Each class's photos, but those that it trains on."""
    files = dataset.read("train")
    return splits.record(files.keeping(np.setdiff1d(files.rows(), training.rows())))


def new_runs_others(dataset: Dataset) -> splits.Digests:
    """Format 2 did not record its own, which are these unless the folder has changed."""
    anew = dataset.serving(splits.Seen(), dataset.known)
    return others(dataset, anew.training())


def report_changes(run: Run, others: splits.Digests) -> None:
    """A resume is exact, and so takes no notice of what has happened to its folder."""
    dataset, source = run.dataset, run.dataset.source
    if not (changes := splits.differences(dataset.read("train"), dataset.seen.photos, others)):
        return
    out = run.plan.out.resolve()
    free = next(path for n in range(2, 10**6) if not (path := out.with_name(f"{out.name}-{n}")).exists())
    flags = {"dataset": source.dataset, "data": source.data, "hierarchy": source.hierarchy, "table": source.table}
    flags |= {"hold-out": run.config.hold_out, "init": out / "ckpt.pt", "out": free}
    words = ["python", sys.argv[0], *(f"--{name}={value}" for name, value in flags.items() if value)]
    words += ["--as-tree"] * source.as_tree
    words += ["--attributes", *dataset.known] if "attributes" in dataset.options else []
    command = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    changed = source.table or source.data
    say(f"{changed} has changed: {'; '.join(changes)}. This run trains on its photos and classes as they were.")
    say(f"To train on the folder as it now is:\n  {command}")


def prepare(run: Run) -> Data:
    dataset, frozen, cache = run.dataset, run.frozen, run.dataset.cache
    must_fit = frozen.autoencoder.needs_fit and not run.start
    if not must_fit or frozen.retrieves:  # so that one reading of a photo serves all that is kept of it
        dataset.read("train", frozen.cached(cache, latents=True))
        with suppress(ValueError):  # a val folder that cannot be used is reported below
            if dataset.has_val:
                dataset.read("val", frozen.cached(cache, latents=True))

    files = dataset.resumed() if run.progress else new_files(run)
    concepts = dataset.known or dataset.concepts(files).children
    files = files if run.progress else dataset.trainable(dataset.without(files, run.config.hold_out))
    if must_fit:
        frozen.fit(files, cache)
    images = Images(files, frozen, cache, latents=True)
    if len(images.rows) < len(files.rows()):
        if run.progress:
            raise OSError("The resumed run trains on those files: run it again once they can be read.")
        images = images.only(dataset.trainable(images.files))

    rest = others(dataset, images.files)
    if run.progress and dataset.recorded.photos and dataset.seen.photos:  # format 1 knew of no change
        rest = new_runs_others(dataset) if run.progress.others is None else run.progress.others
        report_changes(run, rest)

    seen = replace(dataset.seen.adding(images.files), folder=str(dataset.root.resolve()))
    dataset = dataset.serving(seen, concepts)
    try:
        held_out = Images(dataset.held_out(), frozen, cache, latents=True)
        on_first_rank(lambda: dataset.report_fit(held_out, run.plan.out))
        say(f"{len(images.rows)} images train and {len(held_out.rows)} are held out.")
    except ValueError as error:
        say(f"This run cannot tell how well it does on new images. {error}")
        return Data(dataset, images, None, rest)
    return Data(dataset, images, held_out, rest)


def table_name(dataset: Dataset) -> str | None:
    """Its path from the data's folder if it lies there, so that the two can move together."""
    if not dataset.source.table:
        return None
    table, root = dataset.source.table.resolve(), dataset.root.resolve()
    return (table.relative_to(root) if table.is_relative_to(root) else table).as_posix()
