"""`Sampler.rank` and `sample.py --rank`: sort photos by their distance from the query, in a set's space."""

import sys
from pathlib import Path

from torch import Tensor

from nanovicis.datasets.feature_cache import Images
from nanovicis.datasets.images import Picture, save_picture
from nanovicis.decoder import Prompt
from nanovicis.distributed import print0
from nanovicis.extras.retrieval import Gallery
from nanovicis.files import UserError
from nanovicis.naming import ConceptSpace


def ranked(space: ConceptSpace, prompt: Prompt, features: Tensor) -> list[tuple[int, float]]:
    """The index of each feature with its score, the best first."""
    directions = space.directions_from_tokens(prompt.tokens)
    photos, query = (space.coordinates_from_features(directions, x)[0] for x in (features, prompt.features))
    scores, indices = (-(photos - query).norm(dim=1)).sort(descending=True, stable=True)
    return list(zip(indices.tolist(), scores.tolist(), strict=True))


def write_ranking(
    space: ConceptSpace,
    prompts: list[Prompt],
    context: list[Picture],
    query: Picture,
    images: Images,
    count: int,
    out: Path,
) -> None:
    """Print the scores, only the best on a terminal, and draw the best photos that are none of the inputs."""
    if len(prompts) > 1:
        raise UserError("--rank sorts by one query: give one --context and one --query.")
    gallery = Gallery(images, space)
    scores = {images.rows[i]: score for i, score in ranked(space, prompts[0], images.features(images.rows))}
    lines = [f"{score:8.3f}  {images.files.path(row)}" for row, score in scores.items()]
    if sys.stdout.isatty() and len(lines) > count:
        lines[count:] = [f"... and {len(lines) - count} more: a pipe or a file gets them all."]
    print0("Each photo's score is minus its distance from the query, in the space that the set names:")
    print0("\n".join(lines))
    if not (best := gallery.first(scores, count, gallery.copies([*context, query]))):
        raise UserError(f"{images.files.root} holds only the inputs: add other photos.")
    save_picture(gallery.grid([("", context, query, gallery.photos(best))], "nearest in the concept's space"), out)
    print0(f"Wrote {out}")
