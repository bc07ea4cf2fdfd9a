"""Read another method's results from a CSV, however a spreadsheet saved it."""

import csv
import gzip
from pathlib import Path

from nanovicis.hierarchy import Tree, class_id, is_wnid
from nanovicis.report import Results

COLUMNS = ["concept", "query", "predicted"]


def read_predictions(path: Path, tree: Tree) -> Results:
    """A CSV with a row for each result. An empty `predicted` is a result that is missing, and counts as wrong."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = file.readlines()
    except (UnicodeError, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not UTF-8 text, or is cut short: save it again as CSV UTF-8.") from error

    def cells(line: str, separator: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]

    headers = ((i, s, [cell.lower() for cell in cells(line, s)]) for i, line in enumerate(lines) for s in ",;\t|")
    start, separator, header = next((found for found in headers if set(COLUMNS) <= set(found[2])), (0, "", []))
    if any(header.count(column) != 1 for column in COLUMNS):
        raise ValueError(f"{path} needs a header that names each of {', '.join(COLUMNS)} once: add or correct it.")
    results: Results = {}
    for number, line in enumerate(lines[start + 1 :], start + 2):
        row = cells(line, separator)
        if not any(row) or [cell.lower() for cell in row] == header:
            continue
        where = f"{path}, line {number}"
        if len(row) <= max(map(header.index, COLUMNS)) or any(row[len(header) :]):
            raise ValueError(f"{where}, has {len(row)} cell(s) under {len(header)} headings: correct it.")
        concept, query, predicted = (class_id(row[header.index(column)], tree.leaves) for column in COLUMNS)
        if concept not in tree.children or query not in tree.leaves[concept]:
            raise ValueError(f"{where}: the hierarchy has no class {query!r} under {concept!r}; correct one.")
        if predicted and not is_wnid(predicted) and predicted not in tree.classes:
            raise ValueError(f"{where}: {predicted!r} is no class; give one, or leave the cell empty.")
        results.setdefault((concept, query), []).append(predicted)
    if not results:
        raise ValueError(f"{path} has no rows under its header: add one for each result.")
    return {task: sorted(results[task]) for task in sorted(results)}
