"""Tab. 1, D and E: put eval.py's episodes to any other system, and score its pictures in the same way.

python experiments/other_systems.py export --ckpt runs/tiny/ckpt.pt --folder episodes
python experiments/other_systems.py score --ckpt runs/tiny/ckpt.pt --folder episodes

`export` writes <id>/context_0.png ..., <id>/query.png and manifest.json. Have the system write outputs/<id>.png
(or .jpg, .webp); `answer` has the checkpoint do so. The checkpoint gives the tree; give every step the same flags.
"""

import json
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))
from eval import (
    Scoring,
    TreeBenchmark,
    Trial,
    collect,
    held_out_images,
    make_judge,
    open_model,
    photo_scores,
    prompt_of,
)
from experiments.study import run, subcommand
from model import setting
from nanovicis.datasets.concept_tree import Tree
from nanovicis.datasets.images import SUFFIXES, open_image, read_images, save_picture, to_pil
from nanovicis.distributed import progress
from nanovicis.evaluation.report import Report, print_and_save, tree_rows
from nanovicis.files import UserError, file_errors, refuse_overwriting, write_output


@dataclass(frozen=True)
class Options(Scoring):
    folder: Path = setting(Path("episodes"), "holds the episodes and outputs/")


def main(step: str, options: Options) -> None:
    refuse_overwriting(options.json, "score")
    sampler, dataset = open_model(vars(options))
    if not isinstance(dataset.concepts, Tree):
        raise UserError(f"{options.ckpt} is not scored on a tree: pass --ckpt with one that was trained on photos.")
    images = held_out_images(sampler, dataset)
    benchmark = TreeBenchmark(dataset, images, options)
    trials = list(benchmark.trials())
    ids = {trial.seed: f"{i:06}" for i, trial in enumerate(trials)}
    listing = [
        {"id": ids[seed], "concept": concept, "class": leaf, "context": context, "query": query}
        for (concept, leaf), context, query, seed, _ in trials
    ]
    contents = json.dumps(listing, indent=1).encode()
    manifest, outputs = options.folder / "manifest.json", options.folder / "outputs"

    if step == "export" and not manifest.exists():
        for trial in progress(trials, "exporting"):
            folder = options.folder / ids[trial.seed]  # each picture is saved anew: its tags could give its class away
            for i, row in enumerate(trial.context):
                save_picture(open_image(benchmark.context.files[row]), folder / f"context_{i}.png")
            save_picture(open_image(benchmark.queries.files[trial.query]), folder / "query.png")
        outputs.mkdir(exist_ok=True)
        write_output(manifest, contents, "figure")  # last, so that it marks a whole export
    with file_errors("read", manifest):
        if manifest.read_bytes() != contents:
            raise UserError(f"{manifest} lists other episodes: give the flags of its export, or another --folder.")
    written = {path.stem: path for path in sorted(outputs.glob("[0-9]*")) if path.suffix.lower() in SUFFIXES}

    def generate(some: list[Trial]) -> list[list[str]]:
        """With the chunks, the noise and the guidance of eval.py. It labels nothing."""
        guidance = sampler.config.eval_guidance if options.guidance is None else options.guidance
        pictures = sampler.draw(prompt_of(benchmark, some), 1, guidance, some[0].seed)
        for trial, picture in zip(some, to_pil(pictures), strict=True):
            save_picture(picture, outputs / f"{ids[trial.seed]}.png")
        return [[""]] * len(some)

    def classify(some: list[Trial]) -> list[Any]:
        """A missing picture names no class, and so counts as wrong."""
        paths = (written.get(ids[trial.seed]) for trial in some)
        return [judge.label(read_images([path], min(open_image(path).size))) if path else [""] for path in paths]

    if step == "export":
        print(f"{options.folder} holds {len(trials)} episodes. The manifest holds the answers: show it to no system.")
    elif step == "answer":
        if written or sampler.frozen.retrieves:
            raise UserError(f"`answer` needs {outputs} empty, and a checkpoint that draws, such as preset `tiny`.")
        collect(benchmark, trials, generate, "answering")
    else:
        judge = make_judge(dataset, images, options)
        results = collect(benchmark, trials, classify, "scoring")
        rows = tree_rows(str(outputs), benchmark.tree, partial(photo_scores, benchmark.tree), results)
        missing = len(set(ids.values()) - set(written))
        notes = [f"{missing} of {len(trials)} outputs are missing and count as wrong.", *dataset.seen.doubts()]
        title = f"{benchmark.title}, sets of {options.set_size}; judge: {judge.name}"
        print_and_save(Report(title, rows, notes), options.json)


if __name__ == "__main__":
    run(partial(main, subcommand("export", "answer", "score")), Options, __doc__)
