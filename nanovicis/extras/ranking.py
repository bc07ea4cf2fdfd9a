"""`Sampler.rank` and `sample.py --rank`: sort photos by their distance from the query, in a set's space."""

import sys
from pathlib import Path
from typing import Any

from torch import Tensor

from nanovicis.datasets.folders import Context, pictures_in
from nanovicis.datasets.images import save_picture
from nanovicis.distributed import print0
from nanovicis.extras.retrieval import Gallery
from nanovicis.files import UserError


def ranked(sampler: Any, prompt: Any, features: Tensor) -> list[tuple[int, float]]:
    """The index of each feature with its score, the best first. The arguments are a `Sampler` and its `Prompt`."""
    directions = sampler.span(prompt.tokens)
    distances = (sampler.locate(directions, features) - sampler.locate(directions, prompt.features)).norm(dim=2)
    scores, indices = (-distances[0]).sort(descending=True, stable=True)
    return list(zip(indices.tolist(), scores.tolist(), strict=True))


def rank(sampler: Any, prompt: Any, folder: Context) -> list[tuple[Any, float]]:
    if isinstance(folder, str | Path):  # its features are cached
        images = sampler.folder(folder)
        pictures, features = list(map(images.files.path, images.rows)), images.features(images.rows)
    else:
        features = sampler.features(pictures := pictures_in(folder))
    return [(pictures[i], score) for i, score in ranked(sampler, prompt, features)]


def write_ranking(sampler: Any, prompts: list[Any], pair: Any, request: Any, out: Path) -> None:
    """Print the scores, only the best on a terminal, and draw the best photos that are none of the inputs."""
    if len(prompts) > 1:
        raise UserError("--rank sorts by one query: give one --context and one --query.")
    (context, query), count, images = pair, request.samples, sampler.folder(request.rank)
    gallery = Gallery(images)
    scores = {images.rows[i]: score for i, score in ranked(sampler, prompts[0], images.features(images.rows))}
    lines = [f"{score:8.3f}  {images.files.path(row)}" for row, score in scores.items()]
    if sys.stdout.isatty() and len(lines) > count:
        lines[count:] = [f"... and {len(lines) - count} more: a pipe or a file gets them all."]
    print0("Each photo's score is minus its distance from the query, in the space that the set names:")
    print0("\n".join(lines))
    if not (best := gallery.first(scores, count, gallery.copies([*context, query]))):
        raise UserError(f"{request.rank} holds only the inputs: add other photos.")
    save_picture(gallery.grid([("", context, query, gallery.pictures(best))], "nearest in the concept's space"), out)
    print0(f"Wrote {out}")
