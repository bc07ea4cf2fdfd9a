"""Which images a folder holds, and of which class. Every folder layout enters through `list_classes`.

train/<class>/**, val/<class>/**       ImageNet, or nested folders with their own split
ILSVRC/Data/CLS-LOC/{train,val}        Kaggle's ImageNet, labelled by LOC_val_solution.csv
train/<wnid>/images, val/images        Tiny ImageNet, labelled by val/val_annotations.txt
<class>/**                             no split: data.py holds a fifth out

Only images decide a layout, so a folder that holds none counts for nothing.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nanovicis.datasets.concept_tree import is_wnid
from nanovicis.datasets.images import SUFFIXES, Picture
from nanovicis.datasets.listing import Entry, Files
from nanovicis.distributed import leave_out, print0, progress
from nanovicis.files import MANIFEST, UserError, expanded, is_ours

CLUTTER = re.compile(r"^\.|^(__MACOSX|@eaDir|Icon\r)$")
SPLIT = re.compile(r"(.*[ _-])?(train|val|test)(?:ing|id|idation)?([ _-].*|\d+|set|data)?", re.I)
ANY_FOLDERS = "--dataset photos takes every picture, whatever its folder is called"

Context = Sequence[Picture] | str | Path  # pictures, or a folder of them
Folders = dict[str, list[str]]  # a folder, as "" or "a/b/" -> the names of its subfolders


def walk(root: Path, is_quiet: bool = False) -> list[str]:
    """The path of each image below a folder. All else is counted in one line. Links are followed, loops not.

    Our own outputs are no data, but for the samples of the very folder that is named.
    """
    if not root.is_dir():
        raise UserError(
            f"{root} is not a folder: give the folder of your images (in train.py and eval.py, pass --data)."
        )
    others = defaultdict[str, list[str]](list)

    def below(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
        try:
            entries = sorted((x for x in os.scandir(folder) if not CLUTTER.search(x.name)), key=lambda x: x.name)
        except OSError:
            others["folder(s) that cannot be listed"].append(prefix or str(root))
            return
        has_outputs = os.path.exists(folder / MANIFEST)
        for entry in entries:
            path, suffix = prefix + entry.name, os.path.splitext(entry.name)[1].lower()
            if entry.is_dir():
                if (place := Path(entry).resolve()) not in above:
                    yield from below(Path(entry), f"{path}/", (*above, place))
            elif has_outputs and is_ours(Path(entry)) and (prefix or not is_ours(Path(entry), "sample")):
                continue
            elif suffix in SUFFIXES and entry.name != "probe":  # the cache has such files
                yield path
            else:
                others[suffix].append(path)

    paths = list(progress(below(root, "", (root.resolve(),)), "listing", unit="file"))
    rest = ", ".join(f"{len(some)} {kind} ({some[0]})" for kind, some in others.items())
    if not paths:
        raise UserError(f"{root} holds no images{rest and ', only '}{rest}: give a folder of image files.")
    if rest and not is_quiet:
        print0(f"In {root}, these are no images: {rest}.", is_aside=True)
    return paths


def list_images(root: Path) -> Files:
    """Every image below `root`, as one class."""
    return Files(root, list(map(Entry, walk(root))))


def pictures_in(items: Context | Picture) -> list[Picture]:
    """A folder stands for all that it holds, and a pattern for all that it matches."""
    pictures: list[Picture] = []
    for item in [items] if isinstance(items, Picture) else items:
        if not isinstance(item, str | Path):
            pictures.append(item)
            continue
        for path in expanded(Path(item).expanduser()):
            pictures += [path / name for name in walk(path)] if path.is_dir() else [path]
    if not pictures:
        raise UserError("There are no pictures in that list: give some.")
    return pictures


def examples(context: Context) -> list[Picture]:
    pictures = pictures_in(context)
    if not 2 <= len(pictures) <= 64:
        raise UserError(f"The context has {len(pictures)} picture(s), and a set needs 2 to 64: give about five.")
    return pictures


def folders_of(paths: Iterable[str]) -> Folders:
    folders = defaultdict[str, list[str]](list)
    for folder in sorted({path.rpartition("/")[0] for path in paths} - {""}):
        prefix = ""
        for name in folder.split("/"):
            if f"{prefix}{name}/" not in folders:
                folders[prefix].append(name)
                folders[f"{prefix}{name}/"] = []
            prefix += f"{name}/"
    return folders


def split_folders(folders: Folders, folder: str) -> dict[str, str]:
    """The subfolders that are splits, under "train", "val" and "test", however those are spelled.

    A lone `train` beside other folders is a class, as in vehicle/train.
    """
    names = folders[folder]
    alike = defaultdict[str, list[tuple[str, str]]](list)  # seg_train goes with seg_test, and train2017 with val2017
    for name in names:
        if match := SPLIT.fullmatch(name):
            alike[f"{match[1]} {match[3]}".lower()].append((match[2].lower(), f"{folder}{name}/"))
    for group in alike.values():
        if len(splits := dict(group)) < len(group):
            raise UserError(f"Of {', '.join(x for _, x in group)} two are one split: join them. Or {ANY_FOLDERS}.")
        if len(splits) > 1 or len(names) == 1 or any(map(is_wnid, folders[group[0][1]])):
            return splits
    return {}


def find_splits(paths: list[str]) -> dict[str, str]:
    """The splits of a dataset, also inside the wrappers that archives add, such as archive/ or Kaggle's."""
    folders = folders_of(paths)
    folder = next((base for base in ("ILSVRC/Data/CLS-LOC/", "Data/CLS-LOC/") if base in folders), "")
    while not (splits := split_folders(folders, folder)) and len(folders[folder]) == 1:
        folder += f"{folders[folder][0]}/"
    is_album = len(splits) == 1 and 2 * sum(path.startswith(tuple(splits.values())) for path in paths) < len(paths)
    return {} if is_album else splits  # "Train trip" among loose photos is no split


def splits_of(files: Files) -> dict[str, str]:
    return find_splits(list(map(os.fsdecode, files.names)))


def validation_labels(root: Path, folder: Path) -> dict[str, str]:
    """File stem -> wnid, where a table labels a flat validation folder."""
    for table in (folder / "val_annotations.txt", *(up / "LOC_val_solution.csv" for up in (root, *folder.parents[:4]))):
        if table.is_file():
            text = table.read_text("utf-8-sig", errors="replace")
            if labels := dict(re.findall(r'^"?(\w+)\S*?[\s,;"]+(n\d{8})', text, re.M)):
                return labels
            raise UserError(f"{table} gives no picture a class such as n01440764: get it again.")
    return {}


def labelled(root: Path, paths: list[str], base: str, split: str | None, nested: bool) -> list[Entry]:
    """The images below one split's folder. Those that lie beside class folders have the class ""."""
    folders = {path: path.removeprefix(base).rpartition("/")[0] for path in paths if path.startswith(base)}
    below = folders_of(f"{base}{folder}/" for folder in set(folders.values()) if folder)
    if split == "val" and not any(map(is_wnid, below[base])) and (table := validation_labels(root, root / base)):
        labels = {path: table.get(path.rpartition("/")[2].split(".")[0], "") for path in folders}
        if unlabelled := [path for path in labels if not labels[path]]:
            raise UserError(f"{root / unlabelled[0]} is not in the table of labels: add or remove it.")
        return [Entry(path, label, split) for path, label in labels.items()]
    for folder in [folder for folder in below if folder.startswith(base)]:
        if len(strays := list(split_folders(below, folder).values())) > 1:
            raise UserError(
                f"{root / strays[0]} and {root / strays[1]} are splits, it seems, and no classes: "
                f"make them train/ and val/ at the top of the folder, or rename them. Or {ANY_FOLDERS}."
            )
    if not nested:
        return [Entry(path, folder.partition("/")[0], split) for path, folder in folders.items()]
    return [Entry(path, "" if below[f"{base}{folder}/"] else folder, split) for path, folder in folders.items()]


def list_classes(root: Path, nested: bool) -> list[Entry]:
    """A class is a whole path such as animal/dog/pug if `nested`, and otherwise the first folder of the path."""
    paths = walk(root)
    splits, folders = find_splits(paths), folders_of(paths)
    train, val = splits.get("train") if splits else "", splits.get("val")
    if train and not val and set(folders[splits.get("test", "/")]) & set(folders[train]):
        val = splits["test"]  # it has train/'s classes, and so is no heap of unlabelled photos
    entries = [] if train is None else labelled(root, paths, train, "train" if val else None, nested)
    try:
        entries += labelled(root, paths, val, "val", nested) if val else []
    except UserError as error:
        if not entries:
            raise
        print0(f"Going on without {root / str(val)}. {error}")
    bases = tuple(base for base in (train, val) if base is not None)
    leave_out([path for path in paths if not path.startswith(bases)], "image(s) beside the splits that are read")
    return entries
