"""`eval.py --predictions`: score another method's results."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from nanovicis.datasets.concept_tree import Tree, is_wnid, tasks
from nanovicis.datasets.hierarchy import class_id, from_json
from nanovicis.evaluation.report import Report, Results, Scores, tree_rows
from nanovicis.extras.csv_files import read_sheet
from nanovicis.files import UserError


def score_predictions(path: Path, hierarchy: Path, score: Callable[[Tree, Results], Scores]) -> Report:
    """The CSV has a row for each result. An empty `predicted` is a result that is missing, and counts as wrong."""
    tree = from_json(hierarchy)
    sheet = read_sheet(path)
    columns = [sheet.column(name) for name in ("concept", "query", "predicted")]
    if sheet.overlong:
        raise UserError(f"{path}, line {sheet.overlong[0]}, has more cells than headings: correct it.")
    classes = set(tree.classes)
    results: Results = {}
    for line, row in sheet.rows.items():
        concept, query, predicted = (class_id(row[column], tree.leaves) for column in columns)
        if query not in classes or concept not in tree.path(query)[:-1]:
            raise UserError(
                f"{path}, line {line}: the hierarchy has no class {query!r} under {concept!r}; correct one."
            )
        if predicted and not is_wnid(predicted) and predicted not in classes:
            raise UserError(f"{path}, line {line}: {predicted!r} is no class; give one, or leave the cell empty.")
        results.setdefault((concept, query), []).append(predicted)
    results = {task: sorted(results[task]) for task in sorted(results)}
    concepts = {concept for concept, _ in results}
    absent = {task for task in tasks(tree) if concepts.intersection(tree.path(task[0]))} - set(results)
    notes = [f"{len(absent)} task(s) have no row and are not scored, such as {min(absent)}."] if absent else []
    rows = tree_rows("predictions", tree, partial(score, tree), results)
    return Report(f"{path}: {len(sheet.rows)} results for {len(results)} tasks", rows, notes)
