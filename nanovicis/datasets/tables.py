"""Join a table's rows to a folder's pictures, and find its split, its items and its attributes.

A guess is made only where a wrong one is harmless. Elsewhere one reading must fit, or the message shows what was seen.
"""

import filecmp
import json
import posixpath
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanovicis.datasets.concept_tree import composed
from nanovicis.datasets.csv_files import Sheet, read_sheet
from nanovicis.datasets.folders import SPLIT, Files, find_splits, leave_out, walk
from nanovicis.distributed import print0
from nanovicis.files import UserError

FEWEST, ENOUGH = 10, 40  # pictures of a value; between the two, it needs a 200th of the table
EMPTY = {"", "na", "n/a", "#n/a", "nan", "null"}
PICTURE = re.compile(r".*\.(jpe?g|png|webp|avif|tiff?|bmp|gif)", re.I)
SPLIT_HEADING = re.compile(r".*split.*|subset|set|.*partition", re.I)
SPLIT_WORDS = {"0": "train", "1": "val", "2": "test", "dev": "val", "eval": "val", "evaluation": "val"}

Values = dict[str, list[str]]  # attribute -> its values


class Entry(NamedTuple):
    """What a row says of a picture."""

    path: str
    split: str | None
    cells: dict[str, str]  # heading in small letters -> text, for those that are not empty


def plain(text: str) -> str:
    """One spelling for a name or a value: Red and red, 007 and 7.0, a;b and b;a."""
    parts = re.split(r"[;|]|,(?!\d)", " ".join(text.casefold().split()))
    return ";".join(sorted(re.sub(r"^0*(\d+)(\.0+)?$", r"\1", part.strip()) for part in parts))


def tails(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


class Names:
    """The pictures of a folder, by each name that a table in its subfolder `beside` may give them."""

    def __init__(self, paths: list[str], beside: str):
        self.beside = beside
        self.by_path = {composed(path): path for path in paths}
        near, far = (defaultdict[str, list[str]](list) for _ in range(2))  # below that subfolder, and elsewhere
        for spelling, path in self.by_path.items():
            for name in {*tails(spelling), *tails(posixpath.splitext(spelling)[0])}:
                (near if spelling.startswith(f"{beside}/") else far)[plain(name)].append(path)
        self.by_tail = far | near

    def find(self, cell: str) -> list[str]:
        """By a path from the table's folder; or else by the end of a path; or else by a longer path."""
        name = posixpath.normpath(cell.replace("\\", "/"))
        if exact := self.by_path.get(posixpath.normpath(posixpath.join(self.beside, name))):
            return [exact]
        return self.by_tail.get(plain(name)) or [self.by_path[tail] for tail in tails(name) if tail in self.by_path][:1]


def key_column(sheet: Sheet, names: Names) -> int:
    """The column that names the pictures: file_name; or else one of names such as a.jpg; or else any that fits."""
    header = [heading.casefold() for heading in sheet.header]
    columns = {i: sheet.cells(i) for i in range(len(header))}
    candidates = [i for i in columns if header[i] == "file_name"]
    candidates = candidates or [i for i, cells in columns.items() if most(map(PICTURE.fullmatch, cells), cells)]
    # An unnamed column of numbers counts the rows, and one that repeats itself is a size or a price.
    numbers = {i for i, cells in columns.items() if most((plain(cell).isdigit() for cell in cells), cells)}
    numbers -= {i for i in numbers if header[i] not in ("", "unnamed: 0") and most(set(columns[i]), columns[i])}
    candidates = candidates or [i for i in columns if i not in numbers] or [0]
    joins = {i: [found[0] if (found := names.find(cell)) else None for cell in columns[i]] for i in candidates}
    counts = {i: len(set(joins[i]) - {None}) for i in candidates}
    key = max(counts, key=counts.__getitem__)
    if not counts[key]:
        raise UserError(
            f"No column of {sheet.path} names a picture: {sheet.header[key]} has {columns[key][0]}, and a file is "
            f"called {next(iter(names.by_path))}. Correct them, or call the right column file_name."
        )
    if rivals := [i for i in candidates if 2 * counts[i] > counts[key] and joins[i] != joins[key]]:
        raise UserError(
            f"In {sheet.path}, {sheet.header[key]} and {sheet.header[rivals[0]]} name different pictures: "
            "call the right one file_name."
        )
    row, path = next((row, path) for row, path in zip(sheet.rows.values(), joins[key], strict=True) if path)
    shown = textwrap.shorten(", ".join(row), 100)
    print0(f"In {sheet.path}, column {sheet.header[key] or key + 1} names the pictures: the row {shown} is of {path}.")
    return key


def most(tests: Iterable[object], cells: list[str]) -> bool:
    return 2 * sum(map(bool, tests)) > len(cells)


def split_of(text: str) -> str | None:
    return match[2].lower() if (match := SPLIT.fullmatch(text)) else SPLIT_WORDS.get(plain(text))


def split_column(sheet: Sheet, candidates: Iterable[int]) -> int | None:
    """The column whose heading says that it is the split, or whose cells do. Train alone may be a vehicle."""
    for i in candidates:
        cells = sheet.cells(i)
        counts = Counter(map(plain, filter(None, cells)))
        words = [split_of(text) for text in cells if not plain(text).isdigit()]
        if most(words, cells) and {"train"} < set(words) - {None}:
            return i
        if counts and SPLIT_HEADING.fullmatch(sheet.header[i]):
            # Numbers tell only if 0, for training, is the commonest: 1 may mean yes, and 0 to 4 may be folds.
            if most(words, cells) or (set(counts) <= set("012") and counts.most_common(1)[0][0] == "0"):
                return i
            raise UserError(
                f"In {sheet.path}, {sheet.header[i]} seems to be the split but has {', '.join(list(counts)[:4])}: "
                "write train, val and test in it, or rename it."
            )
    return None


def read_entries(root: Path, tables: Sequence[Path], attributes: Sequence[str]) -> tuple[list[Entry], dict[str, str]]:
    """The rows that have a picture, and the spelling of each heading."""
    if not (paths := list(walk(root))):
        raise UserError(f"{root} holds no images: check --data.")
    tops = {f"{folder.relative_to(root).as_posix()}/": split for split, folder in find_splits(root).items()}
    entries, lost, overlong = [], [], []
    unnamed = set(paths)
    headings: dict[str, str] = {}
    for sheet in map(read_sheet, tables):
        here = sheet.path.resolve().parent
        beside = here.relative_to(root.resolve()).as_posix() if here.is_relative_to(root.resolve()) else "."
        names = Names(paths, composed(beside))
        key = key_column(sheet, names)
        others = [i for i, heading in enumerate(sheet.header) if heading and i != key]
        split = split_column(sheet, sorted(set(others) - set(map(sheet.column, attributes))))
        columns = {sheet.header[i].casefold(): i for i in reversed(others) if i != split}
        headings = {name: sheet.header[i] for name, i in columns.items()} | headings
        its_split = split_of(sheet.path.name.partition(".")[0]) if len(tables) > 1 else None
        overlong += [f"{sheet.path} line {line}" for line in sheet.overlong]
        for line, row in sheet.rows.items():
            if not (found := names.find(row[key])):
                lost.append(f"{row[key]} ({sheet.path} line {line})")
                continue
            unnamed.difference_update(found)
            path, *twins = found  # an archive may hold a picture twice
            if other := next((twin for twin in twins if not filecmp.cmp(root / path, root / twin, False)), None):
                raise UserError(f"{sheet.path}, line {line}: {row[key]} may be {path} or {other}; give its path.")
            by_folder = next((name for top, name in tops.items() if path.startswith(top)), None)
            cells = {name: " ".join(row[i].split()) for name, i in columns.items() if row[i].casefold() not in EMPTY}
            entries.append(Entry(path, (its_split or by_folder) if split is None else split_of(row[split]), cells))
    leave_out(overlong, "row(s) with more cells than headings")
    leave_out(lost, "row(s) with no picture")
    leave_out(sorted(unnamed), "picture(s) with no row")
    return entries, headings


def read_table(root: Path, tables: Sequence[Path], attributes: Sequence[str], known: Values) -> dict[str, Files]:
    """The files of "train" and, if there is one, of "val". A picture's class is its attributes, written as JSON.

    The `attributes` are the columns to use, or else all that can serve. A trained model has its `known` values.
    """
    entries, headings = read_entries(root, tables, attributes or list(known))
    splits = {entry.split for entry in entries} - {None}
    if len(tables) > 1 and not splits:
        raise UserError(
            f"Nothing says which split {tables[0]} is: call the tables train.csv and val.csv, or join them."
        )
    used = {"train" if splits else None: "train", "val" if "val" in splits else "test": "val"}
    leave_out([entry.path for entry in entries if entry.split not in used], "picture(s) of another split, or of none")
    entries = [entry for entry in entries if entry.split in used]

    fewest = min(max(FEWEST, len(entries) // 200), ENOUGH)
    usable = {name: {plain(value): value for value in values} for name, values in known.items()}
    asked = {name.casefold() for name in attributes}
    repeats = {}  # in each column that may name items
    for name, heading in sorted(headings.items()):
        spellings = Counter(entry.cells[name] for entry in entries if name in entry.cells)
        counts = Counter(map(plain, spellings.elements()))
        common = {plain(text): text for text in sorted(spellings, key=lambda text: (spellings[text], text))}
        common = {value: text for value, text in common.items() if counts[value] >= fewest}
        kept = sum(counts[value] for value in common)
        if not common:
            repeats[name] = counts.total() - len(counts)
        if not known and len(common) > 1 and (name in asked if asked else 2 * kept >= len(entries)):
            usable[heading] = common
            print0(
                f"{heading}: {len(common)} values on {kept} pictures; {len(entries) - kept} have a rare one or none."
            )
    if unusable := asked - {name.casefold() for name in usable}:
        raise UserError(f"The column {min(unusable)} has no two values of {fewest} pictures each: leave it out.")
    if len(usable) < 2:
        raise UserError(
            f"{tables[0]} gives {len(usable)} attribute(s), so a context would have nothing to say: "
            f"it needs two columns, each with two values of {fewest} pictures or more."
        )
    item = max((name for name in repeats if repeats[name]), key=repeats.__getitem__, default="")
    if item:
        print0(f"{headings[item]} names items: the photos of one stay on one side of the split.")

    listed: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)  # split -> (path, class) -> item
    for entry in sorted(entries, key=lambda entry: entry.path):
        values = {name: usable[name].get(plain(entry.cells.get(name.casefold(), ""))) for name in sorted(usable)}
        if values := {name: text for name, text in values.items() if text}:
            label = json.dumps(values, ensure_ascii=False)
            listed[used[entry.split]][entry.path, label] = entry.cells.get(item, entry.path)
    files = {split: Files(root, items) for split, items in listed.items()}
    for split, items in listed.items():
        files[split].items = np.unique(list(items.values()), return_inverse=True)[1]
    return files
