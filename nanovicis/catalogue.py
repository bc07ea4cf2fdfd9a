"""The dataset `table`: a folder of pictures, and a CSV that gives each picture's attributes."""

import json
import posixpath
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanovicis.attributes import UNKNOWN, Attributes
from nanovicis.datasets import Concepts, Dataset
from nanovicis.folders import SPLIT, Classes, Files, find_splits, walk
from nanovicis.hierarchy import composed
from nanovicis.runtime import say
from nanovicis.tables import Sheet, read_sheet

FEWEST, ENOUGH = 10, 40  # pictures of a value; between the two, it needs a 200th of the table
EMPTY = {"", "na", "n/a", "#n/a", "nan", "null"}

Cells = dict[str, str]  # heading -> value, for those that are not empty


class Entry(NamedTuple):
    """What a table says of a picture."""

    cells: Cells
    split: str | None  # if a column gives it

    def folded(self) -> "Entry":
        """In small letters, since capitals do not matter."""
        return Entry({heading.casefold(): text.casefold() for heading, text in self.cells.items()}, self.split)


def tails(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def count(things: list[str], what: str) -> None:
    if things:
        say(f"Leaving out {len(things)} {what}, such as {things[0]}")


def split_column(sheet: Sheet, key: int) -> int | None:
    """The column in which most cells say train, val or test. Train alone may be a vehicle, unless the heading tells."""
    for i in set(range(len(sheet.header))) - {key}:
        said = [match[2].lower() for row in sheet.rows if (match := SPLIT.fullmatch(row.cell(i)))]
        if 2 * len(said) > len(sheet.rows) and ({"train"} < set(said) or "split" in sheet.header[i].casefold()):
            return i
    return None


class Pictures:
    """The pictures below a folder, by each name that a table may give them."""

    def __init__(self, root: Path):
        self.root = root
        self.paths = [folder + name for folder, names, _ in walk(root) for name in names]
        self.by_path = {composed(path): path for path in self.paths}
        self.by_tail = defaultdict(list)
        for spelling, path in self.by_path.items():
            for tail in {*tails(spelling), *tails(posixpath.splitext(spelling)[0])}:
                self.by_tail[tail].append(path)

    def called(self, name: str, folder: str) -> list[str]:
        """By a path from the table's `folder`; or else by the end of a path; or else by a longer path."""
        name = posixpath.normpath(name.replace("\\", "/"))
        if beside := self.by_path.get(posixpath.normpath(posixpath.join(folder, name))):
            return [beside]
        found = self.by_tail.get(name) or [self.by_path[tail] for tail in tails(name) if tail in self.by_path][:1]
        return [path for path in found if path.startswith(f"{folder}/")] or found


def counts_rows(cells: list[str]) -> bool:
    return any(cells == [str(first + n) for n in range(len(cells))] for first in (0, 1))


def key_column(sheet: Sheet, pictures: Pictures, folder: str) -> int:
    """file_name, or else the first column that names the pictures. One that counts the rows comes last."""
    if "file_name" in map(str.casefold, sheet.header):
        return sheet.column("file_name")
    columns = {i: [row.cell(i) for row in sheet.rows] for i, heading in enumerate(sheet.header) if heading}
    named = {i: [path for cell in cells for path in pictures.called(cell, folder)] for i, cells in columns.items()}
    most = max(len(set(paths)) for paths in named.values())
    if not most:
        raise ValueError(f"No column of {sheet.path} names a picture in {pictures.root}: check --data and --table.")
    able = [i for i in columns if 2 * len(set(named[i])) > most]
    key, *rivals = [i for i in able if not counts_rows(columns[i])] or able
    rivals = [i for i in rivals if named[i] != named[key]]
    if rivals and "".join(columns[key]).isdigit():  # it may count the rows of a longer table
        raise ValueError(
            f"In {sheet.path}, {sheet.header[key]} and {sheet.header[rivals[0]]} name different pictures: "
            "call the right one file_name."
        )
    return key


class Table(Dataset):
    """A picture's class is its attributes, written as JSON."""

    options = ("table", "attributes")

    def inherit(self, concepts: Concepts, table: str | None) -> None:
        path = self.source.table or (self.root / table if table else None)
        self.source = replace(self.source, table=path, attributes=self.source.attributes or list(concepts))

    def sheets(self) -> list[Sheet]:
        usual = [folder / "metadata.csv" for folder in (self.root, *find_splits(self.root).values())]
        paths = [self.source.table] if self.source.table else [path for path in usual if path.is_file()]
        if not paths or not paths[0].is_file():
            raise ValueError(f"{(paths or usual)[0]} is not a file: pass --table with the CSV of these pictures.")
        return [read_sheet(path, self.source.attributes or self.known) for path in paths]

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Of each picture that has a row, with the columns that are asked for, or else all."""
        pictures = Pictures(self.root)
        found: dict[str, Entry] = {}
        lines: dict[str, int] = {}
        lost, overlong = [], []
        for sheet in self.sheets():
            here, top = sheet.path.resolve().parent, self.root.resolve()
            folder = composed(here.relative_to(top).as_posix()) if here.is_relative_to(top) else "."
            headings = self.source.attributes or self.known or filter(None, sheet.header)
            columns = [sheet.column(name) for name in headings]
            key = key_column(sheet, pictures, folder)
            split = split_column(sheet, key)
            for row in sheet.rows:
                where = f"{sheet.path}, line {row.line}"
                paths = pictures.called(row.cell(key), folder)
                if len(row.cells) > len(sheet.header):
                    overlong.append(where)
                elif len(paths) > 1:
                    raise ValueError(f"{where}: {row.cell(key)} may be {paths[0]} or {paths[1]}; give its path.")
                elif not paths:
                    lost.append(f"{row.cell(key)} ({where})")
                else:
                    texts = {sheet.header[i]: " ".join(row.cell(i).split()) for i in columns if i not in (key, split)}
                    cells = {heading: text for heading, text in texts.items() if text.casefold() not in EMPTY}
                    mark = None if split is None else SPLIT.fullmatch(row.cell(split))
                    entry = Entry(cells, mark[2].lower() if mark else None)
                    if found.setdefault(paths[0], entry).folded() != entry.folded():
                        raise ValueError(f"{where}, and line {lines[paths[0]]} differ on {paths[0]}: keep one.")
                    lines.setdefault(paths[0], row.line)
        if not found:
            raise ValueError(f"No row of {sheet.path} names a picture in {self.root}: check its {sheet.header[key]}.")
        if splits := {entry.split for entry in found.values()} - {None}:
            count([path for path, entry in found.items() if not entry.split], "picture(s) with no split")
        if "val" in splits:
            count([path for path, entry in found.items() if entry.split == "test"], "picture(s) of the test split")
        count(overlong, "row(s) with more cells than headings")
        count(lost, "row(s) with no picture")
        count([path for path in pictures.paths if path not in found], "picture(s) with no row")
        return found

    def usable_values(self, described: list[Cells]) -> dict[str, dict[str, str]]:
        """For each attribute, the values that are not rare, by their spelling in small letters."""
        if self.known:
            values = {name: [child.removeprefix(f"{name} ") for child in self.known[name]] for name in self.known}
            return {name: {value.casefold(): value for value in values[name]} for name in values}
        fewest = min(max(FEWEST, len(described) // 200), ENOUGH)
        usable = {}
        for name in sorted({name for cells in described for name in cells}):
            spellings = Counter(cells[name] for cells in described if name in cells)
            counts = Counter(text.casefold() for text in spellings.elements())
            common = {text.casefold(): text for text in sorted(spellings, key=lambda text: (spellings[text], text))}
            common = {value: text for value, text in common.items() if counts[value] >= fewest}
            kept = sum(counts[value] for value in common)
            if len(common) > 1 and (self.source.attributes or 2 * kept >= len(described)):
                usable[name] = common
                rare = f"{len(counts) - len(common)} rare value(s) in {counts.total() - kept} cell(s)"
                empty = f"{len(described) - counts.total()} empty cell(s)"
                say(f"{name}: {len(common)} values on {kept} pictures, leaving out {rare} and {empty}.")
        found = {name.casefold() for name in usable}
        if unusable := [name for name in self.source.attributes if composed(name).casefold() not in found]:
            raise ValueError(f"The column {unusable[0]} has no two values of {fewest} pictures each: leave it out.")
        return usable

    @cached_property
    def classes(self) -> dict[str, str]:
        """Of each picture that has a usable value."""
        usable = self.usable_values([entry.cells for entry in self.entries.values()])
        classes = {}
        for path, entry in self.entries.items():
            folded = entry.folded().cells
            values = {name: usable[name].get(folded.get(name.casefold(), "")) for name in usable}
            if any(values.values()):
                classes[path] = json.dumps({name: text for name, text in values.items() if text}, ensure_ascii=False)
        if len(usable) < 2 or not classes:
            raise ValueError(
                f"The table of {self.root} gives {len(usable)} attribute(s), so a context would have nothing to say: "
                f"it needs two columns, each with two values of {FEWEST} pictures or more."
            )
        return dict(sorted(classes.items()))

    def listing(self, split: str) -> Files | None:
        tops = {name: path.relative_to(self.root).as_posix() + "/" for name, path in find_splits(self.root).items()}
        by_folder = {path: name for path in self.classes for name, top in tops.items() if path.startswith(top)}
        by_column = {path: entry.split for path, entry in self.entries.items() if entry.split}
        splits = by_column or by_folder or dict.fromkeys(self.classes, "train")
        wanted = "test" if split == "val" and "val" not in splits.values() else split
        labelled = [(path, label) for path, label in self.classes.items() if splits.get(path) == wanted]
        return Files(self.root, labelled) if labelled else None

    def groups(self, files: Files) -> Classes:
        return {"": files.rows()}

    def concepts(self, files: Files) -> Attributes:
        cells = {label: json.loads(label) for label in files.classes}
        values = {name: [child.removeprefix(f"{name} ") for child in self.known[name]] for name in self.known}
        for name in () if values else sorted({name for one in cells.values() for name in one}):
            values[name] = sorted({one[name] for one in cells.values() if name in one})
        places = {name: {value: i for i, value in enumerate(values[name])} for name in values}
        labels = np.full((len(files), len(values)), UNKNOWN)
        for label, rows in files.classes.items():
            labels[rows] = [places[name].get(cells[label].get(name, ""), UNKNOWN) for name in values]
        return Attributes(values, labels, files.rows(), files.rows())

    def resumed(self) -> Files:
        asked = {composed(name).casefold() for name in self.source.attributes}
        if asked and asked != {name.casefold() for name in self.known}:
            raise ValueError(f"The resumed run has --attributes {' '.join(self.known)}: keep that, or use --init.")
        return super().resumed()
