"""Read a CSV, however a spreadsheet saved it, or JSON Lines. It serves --table and --predictions."""

import csv
import gzip
import io
import json
import math
import statistics
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nanovicis.datasets.concept_tree import composed
from nanovicis.distributed import print0
from nanovicis.files import UserError, file_errors

# Those in which Excel saves a table: Unicode, and Windows' code pages.
CODE_PAGES = [874, 932, 949, 950, *range(1250, 1259)]
ENCODINGS = ["ascii", "utf_8", "utf_16", "gbk", *(f"cp{number}" for number in CODE_PAGES)]
END = "the end of the file"

Rows = dict[int, list[str]]  # a line's number -> its cells


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: Rows  # each as long as the header
    overlong: list[int]  # the lines that have more cells than that

    def column(self, name: str) -> int:
        """Its place. Capitals do not matter."""
        places = [i for i, heading in enumerate(self.header) if heading.casefold() == name.casefold()]
        if len(places) != 1:
            headings = ", ".join(filter(None, self.header))
            raise UserError(f"{self.path} needs one column {name}, and has {len(places)}: its header is {headings}.")
        return places[0]

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows.values()]


def read_text(path: Path) -> str:
    from charset_normalizer import CharsetMatch, from_bytes  # the toy runs without it

    with file_errors("read", path), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        try:
            readings = from_bytes(file.read(), threshold=math.inf, cp_isolation=ENCODINGS)  # tables are odd text
        except (EOFError, zlib.error) as error:
            raise OSError(error) from error

    def merit(reading: CharsetMatch) -> tuple[bool, float, bool]:
        """A few words of Western Europe read as well in several code pages."""
        return "utf_8" in reading.could_be_from_charset, -reading.chaos, "cp1252" in reading.could_be_from_charset

    decoded = max(readings, key=merit, default=None)
    if decoded is None or "\0" in str(decoded):
        raise UserError(f"{path} is not text: save it as CSV.")
    if decoded.encoding not in ("ascii", "utf_8"):
        encoding = "cp1252" if "cp1252" in decoded.could_be_from_charset else decoded.encoding
        print0(f"Reading {path} as {encoding}. If its letters come out wrong, save it as UTF-8.")
    return composed(str(decoded))


def width(cells: list[str]) -> int:
    """Up to the last cell that is not empty."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def parse(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    with suppress(csv.Error):  # a quote that never closes can outgrow the size of a cell
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = reader.line_num + 1


def csv_rows(path: Path, text: str) -> tuple[list[str], Rows]:
    def usual_width(rows: list[list[str]]) -> int:
        return statistics.median_high([*map(width, rows)] or [0])

    starts = {mark: [cells for _, cells in islice(parse(text, mark), 200)] for mark in ",;\t|"}
    separator = max(starts, key=lambda mark: (sum(len(x) > 1 for x in starts[mark]), usual_width(starts[mark])))
    usual = usual_width(starts[separator])
    if max(map(len, starts[separator]), default=0) < 2:
        raise UserError(f"{path} has no cells parted by commas, semicolons, tabs or |: save it as CSV.")
    rows = dict(parse(f"{text}\n{END}", separator))
    last, cells = rows.popitem()
    if cells != [END]:
        raise UserError(f"{path} has a quote that does not close, at or after line {last}: correct it.")

    # Titles may stand above the header, which is the first row as wide as most. But if that row's cells recur in their
    # columns it is data, and the header is one cell short: R writes no heading over the names of its rows.
    first = next(line for line in rows if width(rows[line]) >= usual)
    below = {(i, cell) for cells in rows.values() if cells != rows[first] for i, cell in enumerate(cells) if cell}
    if len(below.intersection(enumerate(rows[first]))) > 1:
        first = next((line for line in rows if line < first and width(rows[line]) >= usual - 1), 0)
    if not first:
        raise UserError(f"{path} has no header: add a first row that names its columns.")
    header = rows[first]
    rows = {line: cells for line, cells in rows.items() if line > first and cells != header}
    is_short = all(len(row) > len(header) for row in rows.values()) and any(row[-1] for row in rows.values())
    return ["", *header] if is_short else header, rows


def json_rows(path: Path, text: str) -> tuple[list[str], Rows]:
    def cell(value: object) -> str:
        return ";".join(map(cell, value)) if isinstance(value, list) else composed(str(value)).strip()

    records = {}
    for line, record in enumerate(text.split("\n"), 1):
        try:
            records[line] = {key: x for key, x in json.loads(record.strip() or "{}").items() if x is not None}
        except (ValueError, AttributeError) as error:
            raise UserError(f"{path}, line {line}, is no JSON object: correct it.") from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    return header, {line: [cell(record.get(key, "")) for key in header] for line, record in records.items() if record}


def read_sheet(path: Path) -> Sheet:
    header, rows = (json_rows if ".jsonl" in path.suffixes else csv_rows)(path, read_text(path))
    fitting = {
        line: (row + [""] * len(header))[: len(header)] for line, row in rows.items() if width(row) <= len(header)
    }
    if not fitting:
        raise UserError(f"{path} has no rows under a header: add them.")
    return Sheet(path, header, fitting, sorted(rows.keys() - fitting.keys()))
