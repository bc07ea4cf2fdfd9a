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
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from nanovicis.datasets.attributes import Values, class_of, from_children
from nanovicis.datasets.concept_tree import composed
from nanovicis.datasets.folders import SPLIT, find_splits, walk
from nanovicis.datasets.listing import Entry, Files
from nanovicis.datasets.sources import Source
from nanovicis.distributed import leave_out, print0
from nanovicis.extras.csv_files import Sheet, read_sheet
from nanovicis.files import UserError

FEWEST, ENOUGH = 10, 40  # a value needs 0.5% of the rows, but at least the first and at most the second
FEWEST_IF_NAMED = 3  # in a column that --attributes names, it needs 0.2% of them, and at least these
EMPTY = {"", "na", "n/a", "#n/a", "nan", "null"}
SPLIT_HEADING = re.compile(r".*splits?|subset|set|.*partition", re.I)
SPLIT_FLAG = re.compile(r"is.?(train|val|test).*", re.I)
SPLIT_WORDS = {"dev": "val", "eval": "val", "evaluation": "val", "holdout": "val"}
SPLIT_NUMBERS = {"0": "train", "1": "val", "2": "test"}


class Row(NamedTuple):
    """What a row says of a picture."""

    path: str
    split: str | None
    cells: dict[str, str]  # heading in small letters -> text, for those that are not empty
    has_split_column: bool = False


def values_in(classes: Iterable[str]) -> Values:
    cells = [json.loads(label) for label in classes]
    return {name: sorted({x[name] for x in cells if name in x}) for name in sorted({*chain(*cells)})}


def spelled(name: str) -> str:
    """A file's name as a table can hold it: a byte that is not UTF-8 is written as %E9."""
    return composed(re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", name))


def plain(text: str) -> str:
    """One spelling for a name or a value: Red and red, 007 and 7.0, a;b and b;a."""
    parts = re.split(r"[;|]|,(?!\d)", " ".join(text.casefold().split()))
    return ";".join(sorted(re.sub(r"^0*(\d+)(\.0+)?$", r"\1", part.strip(" []'\"")) for part in parts))


def tails(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


class Names:
    """Pictures, by each name that a table in the subfolder `beside` may give them."""

    def __init__(self, paths: list[str], beside: str):
        self.beside = beside
        self.by_path = {spelled(path): path for path in paths}
        self.by_tail = defaultdict(list)
        for spelling, path in self.by_path.items():
            for name in set(map(plain, tails(spelling) + tails(posixpath.splitext(spelling)[0]))):
                self.by_tail[name].append(path)

    def find(self, cell: str) -> list[str]:
        """By a path from the table's folder or from --data; or else by the end of a path; or else by a longer one."""
        name = cell if cell in self.by_path else posixpath.normpath(cell.replace("\\", "/"))
        if exact := self.by_path.get(posixpath.normpath(posixpath.join(self.beside, name))) or self.by_path.get(name):
            return [exact]
        return self.by_tail.get(plain(name)) or [self.by_path[tail] for tail in tails(name) if tail in self.by_path][:1]


def is_counter(cells: list[str]) -> bool:
    """Whether these are numbers with few gaps, as those of rows are. They would match numbered files by chance."""
    numbers = {int(text) if text.isdecimal() else -1 for text in map(plain, cells)}
    return min(numbers) >= 0 and max(numbers) - min(numbers) < 2 * len(numbers)


def key_column(sheet: Sheet, names: Names) -> int:
    """The column that names the pictures: file_name, or else the only one that can."""
    header = sheet.header
    columns = {i: sheet.cells(i) for i, heading in enumerate(header) if heading.casefold() == "file_name"}
    columns = columns or {i: sheet.cells(i) for i in range(len(header))}
    joins = {i: [found[0] if (found := names.find(cell)) else None for cell in columns[i]] for i in columns}
    counts = {i: len(set(joins[i]) - {None}) for i in columns}
    fitting = [i for i in columns if 2 * counts[i] > max(counts.values())]
    telling = [i for i in fitting if not is_counter(columns[i])]
    if not telling:  # counters will do only if they have headings, and no other column has a name for each row
        unique = [i for i in columns if len({x for x in columns[i] if " " not in x}) == len(sheet.rows)]
        unmatched = [i for i in unique if i not in fitting]
        telling = [i for i in fitting if header[i].casefold() not in ("", "unnamed: 0") and not unmatched]
        if not telling:
            i = [*unmatched, *fitting, *columns][0]
            raise UserError(
                f"No column of {sheet.path} surely names the pictures: {header[i] or 'the first'} has {columns[i][0]}, "
                f"and a file is called {next(iter(names.by_path))}. Correct them, or call the right column file_name."
            )
    key = telling[0]
    if rivals := [i for i in telling if joins[i] != joins[key]]:
        raise UserError(
            f"In {sheet.path}, {header[key]} and {header[rivals[0]]} name different pictures: "
            "call the right one file_name."
        )
    row, path = next((row, path) for row, path in zip(sheet.rows.values(), joins[key], strict=True) if path)
    shown = textwrap.shorten(", ".join(row), 100)
    print0(f"In {sheet.path}, column {header[key] or key + 1} names the pictures: the row {shown} is of {path}.")
    return key


def split_of(text: str) -> str | None:
    return match[2].lower() if (match := SPLIT.fullmatch(text)) else SPLIT_WORDS.get(text.casefold())


def split_column(sheet: Sheet, candidates: Iterable[int]) -> int | None:
    """The column whose heading says that it is the split, or most of whose cells do. It is read, or else refused."""
    for i in candidates:
        heading, counts = sheet.header[i], Counter(map(plain, filter(None, sheet.cells(i))))
        is_named = counts and SPLIT_HEADING.fullmatch(heading)
        has_words = 2 * sum(n for text, n in counts.items() if split_of(text)) > counts.total()
        # Numbers tell only if 0, for training, is the commonest: 1 may mean yes, and 0 to 4 may be folds.
        has_numbers = is_named and set(counts) <= set(SPLIT_NUMBERS) and counts.most_common(1)[0][0] == "0"
        seen = ", ".join(f"{text} ({n})" for text, n in counts.most_common(4))
        if has_numbers or (has_words and (is_named or len(set(map(split_of, counts)) - {None}) > 1)):
            print0(f"In {sheet.path}, column {heading} is the split: {seen}.")
            return i
        if is_named or ((has_words or SPLIT_FLAG.fullmatch(heading)) and len(set(sheet.cells(i))) > 1):
            raise UserError(
                f"In {sheet.path}, {heading} seems to be the split but has {seen}: write train, val and test in it; "
                "or if it is none, name it in --attributes or remove it."
            )
    return None


def usual_tables(root: Path, split_folders: Iterable[str]) -> list[Path]:
    both = ([root / top / "metadata.csv", root / top / "metadata.jsonl"] for top in ["", *split_folders])
    return [table for names in both for table in [*filter(Path.exists, names)][:1]]


def read_rows(source: Source, attributes: Sequence[str]) -> tuple[list[Row], dict[str, str]]:
    """The rows that have a picture, and the spelling of each heading."""
    root, paths = source.data, walk(source.data)
    tops = cache(partial(find_splits, paths))  # a table that has a split column needs none of the folders'

    def folder_split(path: str) -> str | None:
        return next((split for split, top in tops().items() if path.startswith(top)), None)

    if not (tables := source.table or usual_tables(root, tops().values())):
        raise UserError(f"{root} has no metadata.csv: pass --table with the CSV of its pictures, or --dataset photos.")
    entries, lost, overlong = [], [], []
    headings: dict[str, str] = {}
    named: set[str] = set()
    root = root.resolve()

    @cache
    def picture(names: Names, cell: str) -> str | None:
        """An archive may hold a picture twice."""
        named.update(found := names.find(cell))
        if other := next((x for x in found[1:] if not filecmp.cmp(root / found[0], root / x, False)), None):
            raise UserError(f"In {sheet.path}, {cell} may be {found[0]} or {other}: give its path.")
        return found[0] if found else None

    for sheet in map(read_sheet, tables):
        # A table's path may say its split, as in val.csv or val/labels.csv. It then names only that folder's pictures.
        place = sheet.path.resolve()
        place = place.relative_to(root) if place.is_relative_to(root) else Path(*place.parts[-min(len(tables), 2) :])
        its_split = next(filter(None, map(split_of, re.split(r"[/.]", place.as_posix())[::-1])), None)
        its_split = its_split if len(tables) > 1 else None
        its_paths = [path for path in paths if its_split and folder_split(path) == its_split]
        names = Names(its_paths or paths, composed(place.parent.as_posix()))
        key = key_column(sheet, names)
        others = [i for i, heading in enumerate(sheet.header) if heading and i != key]
        split = split_column(sheet, sorted(set(others) - set(map(sheet.column, attributes))))
        columns = {sheet.header[i].casefold(): i for i in reversed(others) if i != split}
        headings = {name: sheet.header[i] for name, i in columns.items()} | headings
        overlong += [f"{sheet.path} line {line}" for line in sheet.overlong]
        for line, row in sheet.rows.items():
            if not (path := picture(names, row[key])):
                lost.append(f"{row[key]} ({sheet.path} line {line})")
                continue
            cells = {name: " ".join(row[i].split()) for name, i in columns.items() if row[i].casefold() not in EMPTY}
            if split is None:
                entries.append(Row(path, its_split or folder_split(path), cells))
            else:
                entries.append(Row(path, split_of(row[split]) or SPLIT_NUMBERS.get(plain(row[split])), cells, True))
    if len(tables) > 1 and not any(entry.split for entry in entries):
        raise UserError(f"Nothing says which split {tables[0]} is: call them train.csv and val.csv, or join them.")
    leave_out(overlong, "row(s) with more cells than headings")
    leave_out(lost, "row(s) with no picture")
    leave_out([path for path in paths if path not in named], "picture(s) with no row (add rows to use them)")
    return entries, headings


def used_splits(entries: list[Row]) -> dict[str | None, str | None]:
    """Each split that is read, with the one that it serves as. None leaves it to data.py, which holds a fifth out."""
    splits = {entry.split for entry in entries} - {None}
    if (val := "val" if "val" in splits else "test") in splits:
        return {"train": "train", val: "val"}
    if any(entry.has_split_column for entry in entries):  # it says that all of these train
        return {"train": "train"}
    return {"train" if splits else None: None}


def fewest_pictures(rows: int, is_named: bool = False) -> int:
    """That a value needs in a table of so many rows, not to be rare."""
    return min(max(FEWEST_IF_NAMED, rows // 500) if is_named else max(FEWEST, rows // 200), ENOUGH)


def item_column(entries: list[Row], columns: Iterable[str], attributes: list[str]) -> str:
    """One that is no attribute, and whose values repeat. Either they are mostly rare; or they are many, and the rows of
    one nearly always agree in the attributes. Of several, it is that in which most values repeat."""
    rare, repeats = fewest_pictures(len(entries)), {}
    for name in sorted(set(columns) - set(attributes)):
        rows = [(plain(x.cells[name]), *map(x.cells.get, attributes)) for x in entries if name in x.cells]
        counts = Counter(row[0] for row in rows)
        are_rare = 2 * sum(count for count in counts.values() if count >= rare) < len(rows)
        if are_rare or (len(counts) >= 20 and len(set(rows)) <= 1.2 * len(counts)):
            repeats[name] = sum(count > 1 for count in counts.values())
    return max((name for name in repeats if repeats[name]), key=repeats.__getitem__, default="")


def read_table(source: Source, concepts: dict[str, list[str]]) -> tuple[Files, Values]:
    """The source's `attributes` are the columns to use, or else all that can serve. A model keeps its `concepts`."""
    known, asked = from_children(concepts), {name.casefold() for name in source.attributes}
    if known and asked and asked != {name.casefold() for name in known}:
        raise UserError(f"The model has --attributes {' '.join(known)}: keep that, or fine-tune with --init.")
    entries, headings = read_rows(source, source.attributes or list(known))
    used = used_splits(entries)
    leave_out([entry.path for entry in entries if entry.split not in used], "picture(s) of another split, or of none")
    entries = [entry for entry in entries if entry.split in used]

    fewest = fewest_pictures(len(entries), is_named=bool(asked))
    usable = {name: {plain(value): value for value in values} for name, values in known.items()}
    for name, heading in [] if known else sorted(headings.items()):
        spellings = Counter(entry.cells[name] for entry in entries if name in entry.cells)
        counts = Counter(map(plain, spellings.elements()))
        texts = {plain(text): text for text in sorted(spellings, key=lambda text: (spellings[text], text))}
        common = {value: text for value, text in texts.items() if counts[value] >= fewest}
        kept = sum(counts[value] for value in common)
        if len(common) > 1 and (name in asked if asked else 2 * kept >= len(entries)):
            usable[heading] = common
            print0(
                f"{heading}: {len(common)} values on {kept} pictures; {len(entries) - kept} have a rare one or none."
            )
            rare = [f"{texts[value]} ({count})" for value, count in counts.most_common() if value not in common]
            leave_out(rare, f"value(s) of {heading} that have under {fewest} pictures")
    if unusable := asked - {name.casefold() for name in usable}:
        raise UserError(f"The column {min(unusable)} has no two values of {fewest} pictures each: leave it out.")
    if len(usable) < 2:
        raise UserError(
            f"The table of {source.data} gives {len(usable)} attribute(s), so a context would have nothing to say: "
            f"it needs two columns, each with two values of {fewest} pictures or more."
        )
    if item := item_column(entries, headings, [name.casefold() for name in usable]):
        print0(f"{headings[item]} names items: the photos of one stay on one side of the split.")

    listed, blank = {}, []
    for entry in sorted(entries, key=lambda entry: entry.path):
        values = {name: usable[name].get(plain(entry.cells.get(name.casefold(), ""))) for name in sorted(usable)}
        if label := {name: text for name, text in values.items() if text}:
            name = plain(entry.cells[item]) if item in entry.cells else entry.path
            listed[entry.path, class_of(label), used[entry.split]] = name
        else:
            blank.append(entry.path)
    leave_out(blank, "picture(s) whose values are all rare or empty")
    if not listed:
        raise UserError(f"No picture in {source.data} has a value that the model knows: check the table.")
    files = Files(source.data, [Entry(*key, name) for key, name in listed.items()])
    return files, known or values_in(files.of_split("train").classes or files.classes)
