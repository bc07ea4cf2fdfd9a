"""Read another method's results."""

from pathlib import Path

from nanovicis.hierarchy import Tree, class_id, is_wnid
from nanovicis.report import Results
from nanovicis.tables import read_sheet

COLUMNS = ["concept", "query", "predicted"]


def read_predictions(path: Path, tree: Tree) -> Results:
    """A CSV with a row for each result. An empty `predicted` is a result that is missing, and counts as wrong."""
    sheet = read_sheet(path, COLUMNS)
    columns = [sheet.column(name) for name in COLUMNS]
    classes = set(tree.classes)
    results: Results = {}
    for row in sheet.rows:
        where = f"{path}, line {row.line}"
        if row.written <= max(columns) or len(row.cells) > len(sheet.header):
            raise ValueError(f"{where}, has {row.written} cell(s) under {len(sheet.header)} headings: correct it.")
        concept, query, predicted = (class_id(row.cell(column), tree.leaves) for column in columns)
        if query not in classes or concept not in tree.path(query)[:-1]:
            raise ValueError(f"{where}: the hierarchy has no class {query!r} under {concept!r}; correct one.")
        if predicted and not is_wnid(predicted) and predicted not in classes:
            raise ValueError(f"{where}: {predicted!r} is no class; give one, or leave the cell empty.")
        results.setdefault((concept, query), []).append(predicted)
    return {task: sorted(results[task]) for task in sorted(results)}
