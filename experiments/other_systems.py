"""Tab. 1, D and E: put eval.py's episodes to any other system, and score its pictures in the same way.

python experiments/other_systems.py export --ckpt runs/tiny/ckpt.pt --folder episodes
python experiments/other_systems.py score --ckpt runs/tiny/ckpt.pt --folder episodes

`export` writes <id>/context_0.png ..., <id>/query.png and manifest.json. Have the system write outputs/<id>.png
(or .jpg, .webp); `answer` has the checkpoint do so. The checkpoint gives the tree; give every step the same flags.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from eval import eval_flags, open_model, publish, score_results
from nanovicis.datasets import Photos, Source
from nanovicis.flags import made_of, path
from nanovicis.folders import walk
from nanovicis.images import open_image, read_images, to_pil
from nanovicis.judges import make_judge
from nanovicis.outputs import refuse_overwriting, save_picture
from nanovicis.report import Report
from nanovicis.runtime import progress, run_script
from nanovicis.trials import Scoring, Trial, Trials
from sample import Opening


def export(trials: Trials, names: dict[int, str], episodes: list[Trial], folder: Path) -> None:
    for episode in progress(episodes):
        (here := folder / names[episode.seed]).mkdir(parents=True, exist_ok=True)
        pictures = {f"context_{i}": trials.context.files[row] for i, row in enumerate(episode.context)}
        for name, picture in {**pictures, "query": trials.queries.files[episode.query]}.items():
            refuse_overwriting(out := here / f"{name}.png")
            save_picture(open_image(picture), out)  # anew: a file's name or tags could give its class away


def main() -> None:
    parser = eval_flags(__doc__)
    parser.add_argument("step", choices=["export", "answer", "score"], help="what to do")
    parser.add_argument("--folder", type=path, default="episodes", help="holds the episodes and outputs/")
    args = parser.parse_args()
    refuse_overwriting(args.json)
    sampler, dataset, photos = open_model(made_of(args, Opening), made_of(args, Source))
    if not isinstance(dataset, Photos):
        raise ValueError(f"{args.ckpt} is not scored on a tree: pass --ckpt with one that was trained on photos.")
    trials = Trials(dataset, photos, made_of(args, Scoring))
    outputs = args.folder / "outputs"
    manifest = args.folder / "manifest.json"
    episodes = trials.draw()
    names = {episode.seed: f"{i:06}" for i, episode in enumerate(episodes)}
    listing = [
        {"id": names[e.seed], "concept": e.task[0], "class": e.task[1], "context": e.context, "query": e.query}
        for e in episodes
    ]

    if args.step == "export" and not manifest.exists():
        export(trials, names, episodes, args.folder)
        outputs.mkdir(exist_ok=True)
        manifest.write_text(json.dumps(listing, indent=1))
    if json.loads(manifest.read_bytes()) != listing:
        raise ValueError(f"{manifest} lists other episodes: give the flags of its export, or another --folder.")
    at_the_top = (name for folder, found, _ in walk(outputs, ours_too=True) if not folder for name in found)
    written = {Path(name).stem: outputs / name for name in at_the_top}

    def answer(chunk: list[Trial]) -> list[str]:
        for episode, picture in zip(chunk, to_pil(sampler.frozen.decode(trials.latents(sampler, chunk))), strict=True):
            save_picture(picture, outputs / f"{names[episode.seed]}.png")
        return [""] * len(chunk)

    def classify(chunk: list[Trial]) -> list[str]:
        """A missing picture names no class, and so counts as wrong."""
        files = (written.get(names[episode.seed]) for episode in chunk)
        return [judge(read_images([file], min(open_image(file).size)))[0] if file else "" for file in files]

    if args.step == "export":
        print(f"{args.folder} holds {len(episodes)} episodes. The manifest holds the answers: show it to no system.")
    elif args.step == "answer":
        if written or sampler.frozen.retrieves:
            raise ValueError(f"`answer` needs {outputs} empty, and a checkpoint that draws, such as preset `tiny`.")
        trials.play("answering", episodes, answer)
    else:
        judge = make_judge(trials.scoring.judge, trials.tree, photos, dataset)
        report = Report(f"{trials}; judge: {judge.name}")
        score_results(report, str(outputs), trials.tree, trials.play("scoring", episodes, classify), groups=True)
        missing = sum(name not in written for name in names.values())
        report.notes.append(f"{missing} of {len(episodes)} outputs are missing and count as wrong.")
        if dataset.seen.doubt:
            report.notes.append(dataset.seen.doubt)
        publish(report, args.json)


if __name__ == "__main__":
    run_script(main)
