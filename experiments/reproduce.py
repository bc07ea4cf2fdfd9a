"""Run the paper's experiments in small, and write a page that sets each of its claims beside our figure.

python experiments/reproduce.py    # all that the toy can show
python experiments/reproduce.py --fashion data/fashion --imagenet DIR --sketches DIR --unseen DIR --cub DIR
python experiments/reproduce.py --ckpt CompVis/set-learner --imagenet DIR --judge large

Run again, it goes on where it stopped. Other flags, presets or files give an experiment a new folder.
"""

import json
import math
import runpy
import shlex
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(ROOT := Path(__file__).parents[1]))
import nanovicis  # noqa: F401  (it tunes torch's threads)

# isort: split
from experiments.study import run
from model import setting
from nanovicis.cli import flag
from nanovicis.datasets.feature_cache import hashed, stamp
from nanovicis.evaluation.report import Scores, cell
from nanovicis.files import UserError, write_output
from nanovicis.hardware import Hardware
from nanovicis.presets import PRESETS

INTRODUCTION = """# The paper's claims, in small

`experiments/reproduce.py` wrote this page at seed {seed}{quick}.
A small model's figures cannot be set beside the paper's, but its claims can be tried on one. A claim holds if our
figure beats the control by more than their joint 95% interval, which is over episodes and not over seeds;
if it says "as" or "at least", a tie will do. Within that interval, any other is not shown."""


@dataclass(frozen=True)
class Options(Hardware):
    out: Path = setting(Path("runs/reproduce"), "folder for paper.md, its pictures and the runs")
    fashion: Path | None = setting(None, "the folder that toy/make_fashion.py wrote")
    imagenet: Path | None = setting(None, "ImageNet, or some of its animals and vehicles")
    sketches: Path | None = setting(None, "<wnid>/ folders of sketches")
    unseen: Path | None = setting(None, "<wnid>/ folders of photos of other classes, such as ImageNet-21k's")
    cub: Path | None = setting(None, "a folder for each species of bird")
    ckpt: Path | None = setting(None, "score this model on --imagenet, and train no `retrieval`")
    hierarchy: Path | None = setting(None, "a JSON concept tree for --imagenet, or wordnet")
    judge: str | None = setting(None, "ImageNet's classifier, as for eval.py")
    seed: int = setting(3, "seed of every run", least=0)
    steps: int | None = setting(None, "for a quick try: steps of every training", least=1)
    episodes: int | None = setting(None, "for a quick try: episodes of every score", least=2)
    flow_steps: int | None = setting(None, "for a quick try: Euler steps", least=1)


class Lacking(UserError):
    """Why a row has no figure. In a command, it stands for data that was not given."""


@dataclass
class Job:
    """A script with its flags. A flag that is another job means that job's checkpoint, so that one runs first."""

    name: str
    words: list[Any]
    out: Path
    trains: bool = False

    @cached_property
    def outcome(self) -> Path | Lacking:
        """Runs the script, unless an earlier call has. It leaves scores.json in the folder that this gives."""
        words: list[Any] = [word.checkpoint if isinstance(word, Job) else word for word in self.words]
        if lacking := [word for word in words if isinstance(word, Lacking)]:
            return lacking[0]
        files = [stamp(str(word)) for word in self.words if isinstance(word, Path) and word.is_file()]  # as --ckpt's
        folder = self.out / f"{self.name}-{hashed(PRESETS, *map(str, words), *files)[:6]}"
        if self.trains:
            words += ["--resume", "--out", folder]
        elif "eval" in words or "eval.py" in words:
            words += ["--json", folder / "scores.json"]
        else:
            words += ["--out", folder / ("scores.json" if "few_shot" in words[0] else "scores.png")]
        if not (folder / "command.txt").exists():
            print(command := f"\npython {shlex.join(map(str, words))}\n", flush=True)
            try:
                with mock.patch.object(sys, "argv", list(map(str, words))):
                    runpy.run_path(str(ROOT / words[0]), run_name="__main__")
            except SystemExit as stop:
                if not str(stop).startswith("Error: "):
                    raise
                print(stop)
                return Lacking(f"did not run. {stop}")
            write_output(folder / "command.txt", command.encode(errors="backslashreplace"), "run")  # marks it as done
        return folder

    @property
    def checkpoint(self) -> Path | Lacking:
        return self.outcome if isinstance(self.outcome, Lacking) else self.outcome / "ckpt.pt"

    def folder(self) -> Path:
        if isinstance(self.outcome, Lacking):
            raise self.outcome
        return self.outcome

    def rows(self) -> dict[str, Scores]:
        rows = json.loads((self.folder() / "scores.json").read_text())["rows"]
        return {name: {key: x for key, x in row.items() if x is not None} for name, row in rows.items()}


class Score(NamedTuple):
    """Where one number of the page comes from."""

    job: Job
    key: str
    row: str = ""  # by default the first
    share: float = 1.0  # of that number

    def read(self) -> Scores:
        rows = self.job.rows()
        scores = rows.get(self.row or next(iter(rows)), {})
        if self.key not in scores:
            raise Lacking(f"needs data that give `{self.row or self.key}` a figure")
        return {key: self.share * x for key, x in scores.items()}


def verdict(ours: Scores, key: str, control: Scores, control_key: str, tie_holds: bool = False) -> str:
    """Each claim is that a figure lies above its control; or, if a `tie_holds`, not below it."""
    if f"{key}_ci" not in ours:
        return "too few episodes to tell"
    lead, margin = ours[key] - control[control_key], math.hypot(ours[f"{key}_ci"], control.get(f"{control_key}_ci", 0))
    if lead < -margin:
        return "**fails**"
    return "holds" if lead > margin or tie_holds else "**not shown**"


class Page:
    def __init__(self, options: Options):
        self.options = options
        self.lines: list[str] = []
        self.pictures: list[str] = []

    def given(self, *names: str) -> list[Any]:
        """Those of the user's flags that a script takes too."""
        values = {name: getattr(self.options, name) for name in names}
        return [word for name, value in values.items() if value is not None for word in (flag(name), value)]

    def data(self, name: str) -> Path | Lacking:
        return getattr(self.options, name) or Lacking(f"needs `{flag(name)}`")

    def job(self, name: str, *words: Any, trains: bool = False) -> Job:
        flags = self.given("device", "precision", "cache", "seed", "steps" if trains else "flow_steps")
        return Job(name, [*words, *flags], self.options.out, trains)

    def section(self, title: str, text: str) -> None:
        self.lines += ["", *self.pictures, f"## {title}", "", text, ""]
        self.lines += ["| Paper | Claim | Paper's figure | Ours | Control | Verdict |", "|---|---|---|---|---|---|"]
        self.pictures = []

    def add(self, *cells: object) -> None:
        self.lines.append(f"| {' | '.join(str(x).replace('|', '&#124;') for x in cells)} |")

    def claim(
        self, place: str, text: str, theirs: str, ours: Score, name: str, control: Score, tie: bool = False
    ) -> None:
        try:
            mine, other = ours.read(), control.read()
            against = f"{name}: {cell(other, control.key)}"
            outcome = verdict(mine, ours.key, other, control.key, tie)
            self.add(place, text, theirs, cell(mine, ours.key), against, outcome)
        except Lacking as lacking:
            try:
                self.add(place, text, theirs, cell(ours.read(), ours.key), "", lacking)
            except Lacking as first:
                self.add(place, text, theirs, "", "", first)

    def picture(self, place: str, text: str, job: Job, may_be_shared: bool = True) -> None:
        try:
            source = job.folder() / ("samples.png" if job.trains else "scores.png")
        except Lacking as lacking:
            return self.add(place, text, "a picture", "", "", lacking)
        write_output(self.options.out / (name := f"{job.name}.png"), source.read_bytes(), "figure")
        if may_be_shared:
            self.pictures += [f"{place}. {text}.", "", f"![{place}]({name})", ""]
        else:
            self.add(place, text, "a picture", f"`{name}`", "", "not shared")


def robustness(page: Page, name: str, score: list[Any], clean: Job, keys: list[str]) -> Job:
    """Tab. 2 and 3. The `keys` are the scores for Tab. 3, then for Tab. 2's accuracy and any diversity."""
    two, seven = (page.job(f"{name}-sets-of-{n}", *score, "--set-size", n) for n in (2, 7))
    for key, theirs in zip(keys[1:], ["54.74 against 48.92", "0.824 against 0.719"], strict=False):
        text = f"Sets of 7 beat sets of 2: {key.replace('_', ' ')}"
        page.claim("Tab. 2", text, theirs, Score(seven, key), "sets of 2", Score(two, key))
    for count, score_there in (1, 37.62), (2, 26.01):  # of a clean 46.34
        noisy, share = page.job(f"{name}-noise-{count}", *score, "--noise", count), score_there / 46.34
        text, control = f"With {count} of 5 random it falls as gracefully", Score(clean, keys[0], share=share)
        page.claim("Tab. 3", text, f"to {share:.0%}", Score(noisy, keys[0]), f"{share:.0%} of clean", control, tie=True)
    return noisy


def fisher(page: Page, job: Job) -> None:
    ours, pca, lda = Score(job, "VICIS", "sets of 5"), Score(job, "PCA", "sets of 5"), Score(job, "LDA", "sets of 50")
    page.claim("Fig. 9", "Four directions separate values better than PCA's", "a plot", ours, "PCA", pca)
    page.claim("Fig. 9", "And as well as LDA's on ten times the images", "a plot", ours, "LDA", lda, tie=True)


def on_the_toy(page: Page) -> None:
    page.section("The toy", "Accuracy is that of one shared attribute, unless a row says otherwise.")
    data = page.options.out / "shapes"
    if not (data / "command.txt").exists():
        with mock.patch.object(sys, "argv", ["", "--out", str(data)]):
            runpy.run_path(str(ROOT / "toy/make_shapes.py"), run_name="__main__")
        write_output(data / "command.txt", b"python toy/make_shapes.py\n", "run")
    toy = page.job("toy", "train.py", "--data", data, trains=True)
    page.picture("Fig. 5", "Samples keep the query's value of the set's concept", toy)
    for row, accuracy, entropy in ("one concept", "90.96", "1.88"), ("two concepts", "90.57", "1.77"):
        wrong, copy = Score(toy, "accuracy", f"{row}, wrong context"), Score(toy, "entropy", f"{row}, copy the query")
        page.claim("Tab. A", f"It keeps {row}", accuracy, Score(toy, "accuracy", row), "wrong context", wrong)
        page.claim("Tab. A", f"The rest varies under {row}: entropy", entropy, Score(toy, "entropy", row), "copy", copy)

    few = ["--episodes", page.options.episodes or 10]
    script = "experiments/visual_prompting.py"
    prompting = page.job("toy-prompting", script, "train", "--data", data, "--no-final-score", trains=True)
    prompted = Score(page.job("toy-prompted", script, "eval", "--ckpt", prompting, "--set-size", 4, *few), "accuracy")
    page.claim(
        "Tab. 1, App. I", "It beats Visual Prompting", "on photos", Score(toy, "accuracy"), "prompting", prompted
    )
    robustness(page, "toy", ["eval.py", "--ckpt", toy, *few], toy, ["accuracy", "accuracy"])

    def study(name: str, *flags: Any) -> Job:
        return page.job(name, f"experiments/{name}.py", "--ckpt", toy, *flags)

    page.picture("Fig. 7", "Two levels, unseen values and outlines", study("generalise"))
    edits = page.job("transformations", "experiments/transformations.py", "--data", data, trains=True)
    wrong = Score(edits, "accuracy", "wrong context")
    page.claim(
        "Fig. 8", "It applies the edit that pairs show", "a picture", Score(edits, "accuracy"), "wrong context", wrong
    )
    page.picture("Fig. 8", "Before and after pairs, and the edited query", edits)
    fisher(page, ratios := study("fisher", *page.given("episodes")))
    page.picture("Fig. 9", "The Fisher trace ratio by set size", ratios)
    walk = study("interpolate")
    middle, end = (Score(walk, "neither_end", f"stop {stop}") for stop in (3, 0))
    page.claim(
        "Fig. A", "Halfway between two sizes lie other sizes: their share", "a picture", middle, "at an end", end
    )
    page.picture("Fig. A", "From the smallest size to the largest", walk)
    one_shot(page, study("few_shot", *page.given("episodes")), "on CUB")


def one_shot(page: Page, job: Job, theirs: str) -> None:
    ours, pca = Score(job, "accuracy", "VICIS, 4 directions"), Score(job, "accuracy", "PCA of five, 4 components")
    page.claim("App. G", "Four directions beat PCA's at 5-way 1-shot", theirs, ours, "PCA", pca)


def accurate_and_diverse(page: Page, job: Job) -> None:
    for place, text, theirs, key, name, control in [
        ("Tab. 1", "It uses the set", "46.34", "per_concept", "wrong context", "per_concept"),
        ("Tab. 1", "It is more diverse than a copy", "0.81 against 0.47", "diversity", "copy the query", "diversity"),
        ("Fig. 7", "A broad set gives more classes: entropy", "a picture", "entropy_broad", "", "entropy_narrow"),
    ]:
        page.claim(place, text, theirs, Score(job, key), name or "a narrow set", Score(job, control, name))


def on_fashion(page: Page) -> None:
    page.section("Fashion-MNIST", "Preset `tiny` draws the pictures, and a CNN judges them. Accuracy is per concept.")
    data = "--dataset", "folder", "--data", page.data("fashion")
    tiny = page.job("tiny", "train.py", *data, "--model", "tiny", trains=True)
    page.picture("Fig. 1, B", "Samples of real things", tiny)
    accurate_and_diverse(page, tiny)


def on_imagenet(page: Page) -> None:
    ckpt = page.options.ckpt
    text = (
        "The model is that of `--ckpt`."
        if ckpt
        else "Preset `retrieval` finds real photos, which is far easier than drawing."
        " Against Visual Prompting it has `--pull 0`."
    )
    page.section(
        "ImageNet's classes", f"{text} Accuracy is per concept. ImageNet's terms forbid passing its pictures on."
    )
    data = ["--dataset", "imagenet", "--data", page.data("imagenet"), *page.given("hierarchy")]
    recipe = [*data, "--model", "retrieval", "--no-final-score"]
    model = ["--ckpt", ckpt or page.job("retrieval", "train.py", *recipe, trains=True), *data]
    script, flags = "experiments/visual_prompting.py", page.given("judge", "episodes")
    prompting = page.job("prompting", script, "train", *recipe, trains=True)
    baseline = ["--ckpt", Lacking("needs a Visual Prompting model of that size") if ckpt else prompting, *data]
    clean = page.job("photos", "eval.py", *model, *flags)
    accurate_and_diverse(page, clean)

    sketches = page.data("sketches")
    for name, theirs, sources in [
        ("photos", "46.34 against 26.02", []),
        ("sketch queries", "32.60 against 23.76", ["--query-data", sketches]),
        ("sketch sets", "41.50 against 27.67", ["--context-data", sketches]),
        ("sketches as both", "31.90 against 25.69", ["--query-data", sketches, "--context-data", sketches]),
        ("sets of unseen classes", "39.63 against 29.07", ["--context-data", page.data("unseen")]),
    ]:
        folder = name.replace(" ", "-")
        ours = page.job(f"{folder}-unpulled", "eval.py", *model, *flags, *sources, "--pull", 0)  # prompting has none
        prompted = page.job(f"{folder}-prompted", script, "eval", *baseline, *flags, *sources, "--set-size", 4)
        rows = [(f"It beats Visual Prompting on {name}", theirs, "per_concept")]
        rows += [] if sources else [("It is more diverse than Visual Prompting", "0.81 against 0.70", "diversity")]
        for text, figures, key in rows:
            page.claim("Tab. 1", text, figures, Score(ours, key), "prompting", Score(prompted, key))

    noisier = robustness(
        page, "photos", ["eval.py", *model, *flags], clean, ["per_concept", "per_instantiation", "diversity"]
    )
    groups = [] if isinstance(clean.outcome, Lacking) else [row for row in clean.rows() if row.startswith(" ")]
    for group in groups or [""]:
        before, after = (Score(job, "per_instantiation", group) for job in (clean, noisier))
        text = f"Noise harms each group, per instantiation: {group.strip() or 'all'}"
        page.claim("Tab. B", text, "by 11 to 31 points", before, "2 of 5 random", after)

    def study(name: str, *flags: Any) -> Job:
        return page.job(f"photos-{name}", f"experiments/{name}.py", *model, *flags)

    both = study("two_objects", *flags)
    text = "Of a query's two objects it keeps the set's; model-labelled"
    page.claim("Tab. 4, C", text, "93 against 0", Score(both, "accuracy"), "the other", Score(both, "other_object"))
    fisher(page, study("fisher", *page.given("episodes")))
    one_shot(page, study("few_shot", "--classes", page.data("cub"), *page.given("episodes")), "72.28 against 71.78")
    page.picture(
        "Fig. 1, 7, B",
        "Two levels, a query from outside, sketches",
        study("generalise", *page.given("sketches")),
        False,
    )
    page.picture("Fig. A", "From one value to another", study("interpolate"), False)


def main(options: Options) -> None:
    for name in "fashion", "imagenet", "sketches", "unseen", "cub", "hierarchy":
        if (path := getattr(options, name)) and not path.exists() and (name, path) != ("hierarchy", Path("wordnet")):
            raise UserError(f"{path} does not exist: correct {flag(name)}.")
    page = Page(options)
    quick = shlex.join(map(str, page.given("steps", "episodes", "flow_steps")))
    page.lines += [INTRODUCTION.format(seed=options.seed, quick=quick and f", cut short by `{quick}`")]
    on_the_toy(page)
    on_fashion(page)
    on_imagenet(page)
    page.section(
        "The rest", "`experiments/other_systems.py` writes the episodes for another system, and scores its pictures."
    )
    page.add(
        "Tab. 1, D, E", "It beats BAGEL and ILLUME+", "46.34 against 26.05 and 37.15", "", "", "needs those systems"
    )
    page.add("Fig. 2; Tab. 4, C", "Hosted models ignore the set", "at most 56% right", "", "", "needs those systems")
    page.add("Fig. 3, 4, 6", "Diagrams of the method", "", "", "", "nothing to run")
    write_output(options.out / "paper.md", "\n".join([*page.lines, ""]).encode(errors="backslashreplace"), "figure")
    print(f"\nWrote {options.out / 'paper.md'}")
    if failed := [line for line in page.lines if "did not run" in line]:
        raise UserError(f"{len(failed)} row(s) did not run: the page says why.")


if __name__ == "__main__":
    run(main, Options, __doc__)
