"""`sample.py --web FOLDER`: a page on which a set and a query are chosen by clicking on pictures."""

import html
import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

from PIL import Image, ImageOps

from nanovicis.datasets.folders import list_images
from nanovicis.datasets.images import Picture, open_image
from nanovicis.files import UserError

try:
    import gradio as gr
except ImportError as error:
    raise UserError("--web needs Gradio: pip install gradio") from error

PAGE = 40  # pictures of the folder that are shown at a time
IDEA = "Choose a set that {} a concept. The results keep the query's value of it."
CLICKS = "Choose where pictures go. A click puts one there, and another click takes it out."
WRITING = Lock()  # two threads may show the same picture
CSS = """
/* Gradio's own sizes would need two screens. */
.gradio-container .app { padding: 10px 16px !important; max-width: none !important }
.column, .row { gap: 8px !important }
.grid-wrap, .empty { min-height: 0 !important; max-height: none !important; overflow-y: auto !important }
.grid-container { grid-template: none / repeat(8, minmax(0, 1fr)) !important; grid-auto-rows: auto !important }
.grid-container.pt-6 { padding-top: 22px !important }
.empty { height: 96px !important }
.empty .icon { display: none }
textarea { min-height: 62px }
.info-text, .info-text * { color: var(--body-text-color) !important }
.thumbnail-lg, .gallery-container img { border-radius: 0 !important }
#chosen { display: grid; grid-template-columns: 7fr 2fr }
#chosen .block { min-width: 0 !important; min-height: 100px }
#chosen .grid-container { grid-template-columns: repeat(auto-fill, 56px) !important }
#drop .wrap { flex-direction: row; gap: 8px; min-height: 0; padding: 8px }
#drop .icon-wrap { margin: 0 }
.caption-label { max-width: 100% !important; padding: 0 2px !important; font-size: 10px !important }
.preview { position: fixed !important; inset: 0; z-index: 1000 !important }
"""

Chosen = list[list[Image.Image]]  # a set, its query, and perhaps a second pair; every tab has its own
Shelf = partial(gr.Gallery, object_fit="contain", buttons=["download"])
on = partial(gr.on, show_progress="hidden", trigger_mode="multiple")  # or a quick second click would be lost


def shown(source: Picture) -> Path:
    """A copy for the browser. Given the picture itself, Gradio would write its file anew while it is being served."""
    picture = open_image(source)
    path = Path(os.environ["GRADIO_TEMP_DIR"], f"{hash(picture.tobytes())}.jpeg")
    with WRITING:
        if not path.exists():  # a browser would blur a small picture if it had to enlarge it
            ImageOps.scale(picture, math.ceil(256 / max(picture.size)), Image.Resampling.NEAREST).save(path, quality=95)
    return path


def captioned(result: Image.Image) -> Any:
    """A photo that was found is shown whole, and not as the square that the model saw."""
    path = result.info.get("path")
    return shown(path or result), path and path.name


def toggle(chosen: Chosen, part: int, picture: Image.Image) -> Chosen:
    if picture in chosen[part]:
        chosen[part].remove(picture)
    else:
        chosen[part] = [picture] if part % 2 else [*chosen[part], picture]  # a query stands alone
    return chosen


def add_dropped(chosen: Chosen, part: int, paths: list[str]) -> Any:
    for path in paths:
        try:
            toggle(chosen, part, open_image(path))
        except UserError as error:  # Gradio reads this as HTML, and the folder of its copy means nothing to the user
            gr.Warning(html.escape(str(error).replace(path, Path(path).name)))
    return chosen, None


def build(sampler: Any, request: Any) -> gr.Blocks:
    retrieves, is_slow = sampler.frozen.retrieves, sampler.config.width > 256  # B, L and the authors' model
    paths, complaint = {}, ""
    sampler = sampler.with_gallery(request.gallery or (retrieves and request.web))
    try:
        is_listed = retrieves and not request.gallery
        files = sampler.decoder.images.files if is_listed else sampler.cache.read(list_images(request.web))
        paths = {files.digests[row]: files.path(row) for row in files.rows()}
    except UserError as error:  # pictures can still be dropped in
        print(complaint := str(error))
    mixed = sorted(paths)  # digests are as good as random
    pages = [mixed[start : start + PAGE] for start in range(0, len(mixed) or 1, PAGE)]
    known = zip(
        sampler.concept_prototypes.get("names", ()), sampler.concept_prototypes.get("examples", ()), strict=False
    )
    examples = {name: x.tolist() for name, x in known if set(x.tolist()) <= paths.keys()}
    examples = {"(empty)": []} | (examples or {"(any five)": mixed[:5]})

    def fill(chosen: Chosen, part: int, example: list[str]) -> Chosen:
        pictures = [open_image(paths[digest]) for digest in examples[example[0]]]
        chosen[part & ~1], chosen[part | 1] = pictures[:-1], pictures[-1:]  # the set and query that `part` is one of
        return chosen

    def add_clicked(chosen: Chosen, part: int, page: int, click: gr.SelectData) -> Chosen:
        return toggle(chosen, part, open_image(paths[pages[page][click.index]]))

    def take_out(chosen: Chosen, click: gr.SelectData) -> Chosen:
        del chosen[shelves.index(click.target)][click.index : click.index + 1]  # after a double click it may be gone
        return chosen

    def turn(page: int) -> list[Path]:
        return [shown(paths[digest]) for digest in pages[page]]

    def draw(chosen: Chosen, seed: int, _: Any = gr.Progress(track_tqdm=True)) -> Iterator[Any]:  # noqa: B008
        pairs = [chosen[:2], chosen[2:]] if any(chosen[2:]) else [chosen[:2]]
        try:
            if not all(len(context) > 1 and query for context, query in pairs):
                raise UserError("A set needs two or more pictures, and a query: click on some.")
            prompts = [sampler.prompt(context, *query) for context, query in pairs]
            note = "\n".join(str(sampler.concept(prompt) or "") for prompt in prompts)
            inputs, gallery, plain, results = [x for some in chosen for x in some], sampler.decoder, [], []
            if retrieves:
                plain = gallery.photos(gallery.neighbours(prompts[0].features, gallery.copies(inputs), request.samples))
            latents = sampler.latents(prompts, request.samples, request.guidance, seed)
            for result in sampler.decoder.pictures(latents, prompts, inputs):
                results.append(captioned(result))
                if is_slow:
                    yield note, results, []
            yield note, results, list(map(captioned, plain))
        except UserError as error:
            yield str(error), [], []

    idea = IDEA.format(sampler.concept_prototypes.get("relation", "varies over the kinds of"))
    parts = ["Set", "Query"] if retrieves else ["Set", "Query", "Second set", "Second query"]
    with gr.Blocks(analytics_enabled=False, title="nanoVICIS") as blocks, gr.Row():
        chosen, seed = gr.State(fill([[] for _ in parts], 0, [*examples][1:])), gr.State(request.seed)
        with gr.Column():
            part = gr.Radio(parts, value="Set", type="index", label=idea, info=CLICKS)
            page = gr.Dropdown([f"Page {i + 1}" for i, _ in enumerate(pages)], type="index", container=False)
            folder = Shelf(
                turn, inputs=page, label=complaint, show_label=bool(complaint), allow_preview=False, elem_id="folder"
            )
            drop = gr.File(file_count="multiple", show_label=False, elem_id="drop")
        with gr.Column():
            example = gr.Dataset(components=["text"], samples=[[name] for name in examples], samples_per_page=16)
            with gr.Row(elem_id="chosen"):
                shelves: list[Any] = [Shelf(label=name, allow_preview=False) for name in parts]
            note = gr.Textbox("When the set and the query are chosen, press New results.", container=False)
            results = Shelf(label="Results")
            plain = Shelf(label="Plain neighbours, which ignore the set", visible=retrieves)
            with gr.Row():
                again = gr.Button("New results", variant="primary")
                stop = gr.Button("Stop", visible=is_slow)

        on(folder.select, add_clicked, [chosen, part, page], chosen)
        on(drop.upload, add_dropped, [chosen, part, drop], [chosen, drop])
        on(example.click, fill, [chosen, part, example], chosen)
        on([shelf.select for shelf in shelves], take_out, chosen, chosen)
        changes = [blocks.load, chosen.change]
        on(changes, lambda chosen: [list(map(shown, some)) for some in chosen], chosen, shelves)
        on(again.click, lambda seed: seed + 1, seed, seed)
        triggers, outputs = [seed.change] if is_slow else [seed.change, *changes], [note, results, plain]
        drawing = gr.on(triggers, draw, [chosen, seed], outputs, show_progress_on=note, trigger_mode="always_last")
        stop.click(None, cancels=drawing)  # the picture that is under way still runs to its end
    return blocks


def serve(sampler: Any, request: Any) -> None:
    """Until Ctrl-C."""
    # Gradio serves all that is in its cache, which by default it shares with other programs and never empties.
    with TemporaryDirectory() as cache:
        os.environ.update(GRADIO_TEMP_DIR=cache, GRADIO_RUN_HISTORY="False")
        build(sampler, request).launch(inbrowser=True, share=False, css=CSS, footer_links=[])
