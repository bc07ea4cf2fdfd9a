"""Read a CSV, however a spreadsheet saved it. It serves --table and --predictions."""

import csv
import gzip
import statistics
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nanovicis.hierarchy import composed

END = "the end of the file"


class Row(NamedTuple):
    line: int
    cells: list[str]  # up to the last that is not empty
    written: int  # how many it has, with the empty ones at its end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: list[Row]

    def column(self, name: str) -> int:
        """Its place. Capitals do not matter."""
        places = [i for i, heading in enumerate(self.header) if heading.casefold() == composed(name).casefold()]
        if len(places) != 1:
            headings = ", ".join(filter(None, self.header))
            raise ValueError(f"{self.path} needs one column {name}, and has {len(places)}: its header is {headings}.")
        return places[0]


def rows_of(lines: list[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    for record in reader:
        cells = [composed(cell).strip() for cell in record]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells, len(record))
        line = reader.line_num + 1


def read_sheet(path: Path, wanted: Collection[str] = ()) -> Sheet:
    """The header is the first row that has the columns `wanted`, or else that is as wide as most."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = file.readlines()
    except (UnicodeError, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not UTF-8 text, or is cut short: save it again as CSV UTF-8.") from error
    wanted = {composed(name).casefold() for name in wanted}

    def find_header(separator: str) -> tuple[tuple[bool, int, int], Row]:
        """With how well this separator does."""
        start: list[Row] = []
        with suppress(csv.Error):
            start += islice(rows_of(lines, separator), 200)
        width = statistics.median_high([len(row.cells) for row in start] or [0])
        named = [row for row in start if wanted and wanted <= {cell.casefold() for cell in row.cells}]
        header = next(iter(named or [row for row in start if len(row.cells) >= width]), Row(0, [], 0))
        fitting = sum(1 < len(row.cells) <= len(header.cells) for row in start)
        return (bool(named), fitting, width), header

    separator = max(",;\t|", key=lambda separator: find_header(separator)[0])
    header = find_header(separator)[1]
    rows: list[Row] = []
    with suppress(csv.Error):  # a quote that never closes can outgrow the size of a cell
        for row in rows_of([*lines, "\n", END], separator):
            rows.append(row)
    last = rows.pop() if rows else header
    if last.cells != [END]:
        raise ValueError(f"{path} has a quote that does not close, at or after line {last.line}: correct it.")
    rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
    if not rows:
        raise ValueError(f"{path} has no rows under a header: add them.")
    return Sheet(path, header.cells, rows)
