"""Where a dataset lies, and what a checkpoint says of it. Nothing else on the data's way sees a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from model import setting
from nanovicis.checkpoint import Checkpoint
from nanovicis.cli import flag
from nanovicis.datasets.concept_tree import Tree
from nanovicis.datasets.duplicates import TrainedOn
from nanovicis.datasets.feature_cache import Cache
from nanovicis.datasets.listing import Classes, Files
from nanovicis.distributed import print0
from nanovicis.files import UserError, is_ours


@dataclass(frozen=True)
class Source:
    """Where the images are. What is not given is the checkpoint's, if there is one."""

    dataset: str = setting("", "toy, animals, photos, folder, table or imagenet; by default the checkpoint's, or toy")
    data: Path = setting(None, "the images; by default those of that checkpoint, or data/<dataset>")
    hierarchy: Path | None = setting(None, "a JSON concept tree, or wordnet, in place of the dataset's own")
    as_tree: bool = setting(False, "take folders that look like splits, as men/shoes and women/shoes do, as concepts")
    keep_bursts: bool = setting(False, "for folders and tables: also score photos whose features are nearly the same")
    table: Sequence[Path] = setting((), "for --dataset table: the CSV, or one for each split; by default metadata.csv")
    attributes: Sequence[str] = setting((), "its columns that are concepts; by default all that can serve")

    @property
    def is_folder(self) -> bool:
        """The animals are nested folders like any others, with a place and a preset of their own."""
        return self.dataset in ("folder", "animals")

    def state_dict(self) -> dict[str, object]:
        """What a checkpoint keeps of it. A table that lies in the folder may move with it."""
        root, tables = self.data.resolve(), [table.resolve() for table in self.table]
        tables = [table.relative_to(root) if table.is_relative_to(root) else table for table in tables]
        return {"dataset": self.dataset, "data": str(root), "tables": [table.as_posix() for table in tables]}


@dataclass(frozen=True)
class CheckpointData:
    """A fine-tune inherits `seen`; a score also `concepts`; a resume also `photos` and `listed`."""

    seen: TrainedOn = field(default_factory=TrainedOn)  # the photos that the model has learned from
    concepts: dict[str, list[str]] = field(default_factory=dict)  # each with its instantiations
    photos: dict[str, np.ndarray] | None = None  # the digests of those that the run trains on, by class
    listed: np.ndarray | None = None  # and of all that its folder held

    @property
    def is_resumed(self) -> bool:
        """Never on the toy, whose split is fixed."""
        return self.photos is not None


def open_source(source: Source, checkpoint: Checkpoint | None, cache: Cache, use: str) -> tuple[Source, CheckpointData]:
    """The checkpoint's `use` is "fine-tune", "score" or "resume". A fine-tune that names a dataset starts afresh."""
    name = source.dataset or (checkpoint.dataset if checkpoint else "toy")
    unused = [] if name == "table" else ["table", "attributes"]
    unused += ["hierarchy", "as_tree"] if name in ("toy", "photos", "table") else []
    for option in filter(vars(source).get, unused):
        raise UserError(f"--dataset {name} takes no {flag(option)}: change one of them.")
    if not checkpoint:
        return replace(source, dataset=name, data=source.data or Path("data", name)), CheckpointData()

    home, concepts = Path(checkpoint.data), checkpoint.tree
    root = source.data or (Path("data", name) if use == "fine-tune" and source.dataset else home)
    name = checkpoint.dataset if use == "resume" else name
    source = replace(source, dataset=name, data=root)
    if name != "toy" and (checkpoint.fingerprint or checkpoint.seen.without_thumbnail):
        from nanovicis.extras.legacy_photos import find_seen_photos

        find_seen_photos(checkpoint, [root, home], cache)

    is_same = name == checkpoint.dataset and (use != "fine-tune" or root.resolve() == home.resolve())
    if is_same:
        source = replace(source, table=source.table or [find_table(root / x, checkpoint) for x in checkpoint.tables])
    elif use == "fine-tune" or name in ("photos", "table"):
        concepts = {}
    if is_same and use == "fine-tune":  # it reads the concepts anew, but with the options that those were read with
        from nanovicis.extras.hierarchies import is_own_tree

        source = replace(source, as_tree=True, attributes=source.attributes or list(concepts))
        if name in ("toy", "photos", "table") or source.hierarchy or is_own_tree(name, Tree(concepts)):
            concepts = {}
    past, training = CheckpointData(checkpoint.seen, concepts), checkpoint.training
    if use != "resume" or not training or training.photos is None:
        return source, past
    if name == "photos" and (table := checkpoint.path.with_name("metadata.csv")).exists() and not is_ours(table):
        print0(f"{table} has changed, and this run keeps its first labels: for the new, use --init with another --out.")
    photos = {label: digests.numpy().copy() for label, digests in training.photos.items()}
    listed = None if training.listed is None else training.listed.numpy().copy()  # the file's map must not last
    return source, replace(past, photos=photos, listed=listed)


def find_table(path: Path, checkpoint: Checkpoint) -> Path:
    """One that lay in a run's folder moves with that folder."""
    beside = checkpoint.path.with_name(path.name)
    return beside if beside.exists() and not path.exists() else path


def resumed_files(listed: Files, past: CheckpointData, source: Source) -> Files:
    """The very photos that a run began with, in their order and their classes of then."""
    rows = listed.rows()
    if not past.photos:
        raise UserError(f"The images in {listed.root} are not the resumed run's: restore them, or use --init.")
    order = rows[listed.digests[rows].argsort(kind="stable")]
    known = listed.digests[order]
    classes: Classes = {}
    if lost := len(np.setdiff1d(np.concatenate(list(past.photos.values())), known)):
        raise UserError(
            f"{listed.root} lacks {lost} of the photos that the resumed run trains on: "
            "restore them, or go on with --init and another --out."
        )
    moved = 0
    for label, digests in past.photos.items():
        classes[label] = order[known.searchsorted(digests)]
        moved += int(np.isin(digests, listed.digests[listed.classes.get(label, [])], invert=True).sum())
    if source.dataset != "table" and listed.classes.keys().isdisjoint(classes):  # an old run made its own classes
        moved = 0
    new = 0 if past.listed is None else len(np.setdiff1d(known, past.listed))
    if new or moved:
        print0(
            f"{[*source.table, listed.root][0]} has changed, by {new} new photo(s) and {moved} moved to another class. "
            "This run trains on its photos as they were; for the data as they are, use --init with another --out."
        )
    return listed.only(classes)
