"""The page of `sample.py --web`: the real command, driven in the Chromium that is on PATH."""

import io
import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import pytest
from helpers import ROOT, finish, free_port, nearest_class, refusal, script, start, write_photos
from PIL import Image

from toy.make_shapes import COLOURS, draw

OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
PLAIN = "Plain neighbours, which ignore the set"
TOO_FEW = "A set needs two or more pictures, and a query: click on some."
MARKUP = "<img src=x onerror=alert(1)> **&amp;"


def test_without_gradio_the_flag_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    monkeypatch.delitem(sys.modules, "nanovicis.extras.page", raising=False)
    assert "pip install gradio" in refusal("sample.py", "--ckpt", "not loaded.pt", "--web", ".")


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("gradio")
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE.split())


@contextmanager
def serving(browser, ckpt, folder, *flags):
    """Gives a function that opens a tab. No tab may ask another host for anything, and no file may stay behind."""
    port, temporary, asked = free_port(), Path("temporary").resolve(), []
    temporary.mkdir()
    window = browser.new_context(viewport={"width": 1280, "height": 720})
    window.on("request", lambda request: asked.append(request.url))
    with mock.patch.dict(os.environ, GRADIO_SERVER_PORT=str(port), BROWSER="true", TMPDIR=str(temporary)):
        server = start("-u", ROOT / "sample.py", "--ckpt", ckpt, "--web", folder, *flags)
    try:
        said = ""
        while f"http://127.0.0.1:{port}" not in said:
            said += (line := server.stdout.readline())
            assert line, said
        yield lambda **how: Tab(window.new_page(), f"http://127.0.0.1:{port}", **how)
        window.close()
        server.send_signal(signal.SIGINT)
        said += finish(server)
    finally:
        server.kill()
    assert "Traceback" not in said and "Warning" not in said, said
    assert {urlsplit(url).hostname for url in asked if url.startswith(("http", "ws"))} == {"127.0.0.1"}
    assert not list(temporary.rglob("*.jpeg"))


class Tab:
    def __init__(self, page, address, is_empty=False):
        self.page, self.address = page, address
        page.goto(address)
        self.until(lambda: is_empty or (self.sources("folder") and self.sources("Query")))

    def until(self, is_done):
        deadline = time.monotonic() + 60
        while not is_done():
            assert time.monotonic() < deadline, self.note()
            self.page.wait_for_timeout(100)

    def shelf(self, label):
        if label == "folder":
            return self.page.locator("#folder .thumbnail-lg")
        return self.page.locator(f".block:has(label:text-is('{label}')) .thumbnail-lg")

    def sources(self, label):
        return self.shelf(label).locator("img").evaluate_all("images => images.map(image => image.src)")

    def pictures(self, label):
        return [Image.open(io.BytesIO(self.page.request.get(url).body())) for url in self.sources(label)]

    def colours(self, label):
        return list(map(colour_of, self.pictures(label)))

    def keeps(self, colour):
        return self.colours("Results").count(colour) >= 7

    def note(self):
        return self.page.locator("textarea").input_value()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def add(self, part, places):
        self.page.get_by_label(part, exact=True).check()
        for place in places:
            self.shelf("folder").nth(place).click()

    def drop(self, part, name, contents):
        self.page.get_by_label(part, exact=True).check()
        make = """([name, bytes]) => {
            const dragged = new DataTransfer();
            dragged.items.add(new File([new Uint8Array(bytes)], name));
            return dragged;
        }"""
        dragged = self.page.evaluate_handle(make, [name, list(contents)])
        self.page.locator("#drop").get_by_text("Drop File Here").dispatch_event("drop", {"dataTransfer": dragged})

    def fits_the_window(self):
        return self.page.evaluate("document.documentElement.scrollHeight <= innerHeight")


def colour_of(picture):
    """Of a toy's shape, by its brightest pixels."""
    pixels = np.asarray(picture.resize((36, 36), Image.Resampling.BOX), float).reshape(-1, 3)
    inside = np.median(pixels[pixels.sum(1) > 0.85 * pixels.sum(1).max()], axis=0)
    return min(COLOURS, key=lambda name: np.abs(inside - COLOURS[name]).sum())


def place_of(picture):
    """Which of the toy's nine cells holds the shape."""
    return np.asarray(picture.convert("L").resize((3, 3), Image.Resampling.BOX)).argmax()


def three_alike(values, others):
    """The places of three pictures that agree in their `values`, and differ in the `others`."""
    for value in values:
        places = {other: i for i, other in enumerate(others) if values[i] == value}
        if len(places) >= 3:
            return list(places.values())[:3]


@pytest.fixture(scope="module")
def trained_toy(browser, tmp_path_factory):
    """A folder that holds runs/toy and data/toy. NANOVICIS_TOY names one, and saves minutes."""
    if given := os.environ.get("NANOVICIS_TOY"):
        return ROOT / given
    home = tmp_path_factory.mktemp("toy")
    script("toy/make_shapes.py", "--out", home / "data/toy")
    script("train.py", "--data", home / "data/toy", "--out", home / "runs/toy", "--cache", home / "cache")
    return home


@pytest.mark.slow
def test_clicks_on_the_toy(browser, trained_toy):
    with serving(browser, trained_toy / "runs/toy/ckpt.pt", trained_toy / "data/toy") as new_tab:
        tab, other = new_tab(), new_tab()
        other.until(lambda: len(other.sources("Results")) == 8 and "agrees on" in other.note())
        opening = [other.sources(label) for label in ("Set", "Query", "Results")]
        assert other.fits_the_window()
        colours, places = tab.colours("folder"), list(map(place_of, tab.pictures("folder")))

        # Three clicks for a set and one for a query.
        tab.press("(empty)")
        alike = three_alike(colours, places)
        query = next(i for i, colour in enumerate(colours) if colour != colours[alike[0]])
        tab.add("Set", alike)
        tab.add("Query", [query])
        tab.until(lambda: tab.keeps(colours[query]) and "agrees on colour" in tab.note())
        before = tab.sources("Results")
        tab.press("New results")
        tab.until(lambda: tab.sources("Results") != before and tab.keeps(colours[query]))

        # A click takes a picture out, whether among the chosen or in the folder.
        tab.shelf("Set").first.click()
        tab.add("Set", alike[1:2])
        tab.until(lambda: tab.note() == TOO_FEW and len(tab.sources("Set")) == 1 and not tab.sources("Results"))
        tab.shelf("Set").first.click()
        tab.until(lambda: not tab.sources("Set"))
        tab.add("Set", three_alike(places, colours))
        tab.until(lambda: list(map(place_of, tab.pictures("Results"))).count(places[query]) >= 7)
        tab.until(lambda: len(tab.sources("Set")) == 3 and len(set(tab.colours("Results"))) > 2)

        # One click fills in a second set, whose query is then dropped in.
        tab.page.get_by_label("Second set").check()
        tab.press("colour")
        tab.drop("Second query", "notes & <b>.png", b"no picture")
        tab.page.get_by_text("is not a JPEG").wait_for()
        draw("cross", 6, 0, "green").resize((72, 72)).save(contents := io.BytesIO(), "PNG")
        tab.drop("Second query", "mine.png", contents.getvalue())
        tab.until(lambda: tab.colours("Second query") == ["green"] and tab.keeps("green"))
        assert list(map(place_of, tab.pictures("Results"))).count(places[query]) >= 6

        # The other tab has noticed nothing, and its own query can be dropped too.
        other.press("New results")
        other.until(lambda: other.sources("Results") != opening[2])
        assert [other.sources("Set"), other.sources("Query")] == opening[:2] and not other.sources("Second set")
        other.press("colour")
        other.drop("Query", "mine.png", contents.getvalue())
        other.until(lambda: other.colours("Query") == ["green"] and other.keeps("green"))

        # A click means the picture of the page that is shown.
        first = other.sources("folder")
        other.page.get_by_role("combobox").click()
        other.page.get_by_role("option", name="Page 2", exact=True).click()
        other.until(lambda: other.sources("folder") != first)
        other.add("Query", [3])
        other.until(lambda: other.sources("Query") == other.sources("folder")[3:4])


@pytest.mark.slow
def test_photos_are_found_and_no_other_file_is_served(browser, retrieval_run):
    folder = write_photos(Path("photos").resolve(), count=7, seed=2)
    for path in list(folder.rglob("*.png")):
        path.rename(path.with_name(MARKUP + path.name))
    (folder / "diary.txt").write_text("private")
    (folder / "broken.png").write_text("private")
    ckpt = Path(shutil.copy(retrieval_run / "ckpt.pt", ".")).resolve()  # in the server's working directory
    with serving(browser, ckpt, folder, "--samples", 4) as new_tab:
        tab = new_tab()
        tab.until(lambda: len(tab.sources("Results")) == len(tab.sources(PLAIN)) == 4)
        assert len(tab.sources("folder")) == 35 and not tab.page.get_by_text("Second set").count()
        assert set(map(nearest_class, tab.pictures(PLAIN))) == set(map(nearest_class, tab.pictures("Query")))
        assert all(3 * picture.width == 4 * picture.height for picture in tab.pictures("Results"))  # not cropped
        assert all(name.startswith(MARKUP) for name in tab.shelf("Results").all_inner_texts())
        assert tab.fits_the_window()

        tab.shelf("Results").first.click()
        assert tab.page.get_by_test_id("detailed-image").bounding_box()["height"] > 500
        assert tab.page.locator(".preview .caption").inner_text().startswith(MARKUP)
        assert not tab.page.locator("img[src=x]").count()

        for path in ckpt, ckpt.name, folder / "diary.txt", folder / "broken.png":
            assert tab.page.request.get(f"{tab.address}/gradio_api/file={path}").status == 403


@pytest.mark.slow
def test_a_slow_model_waits_for_the_button_and_can_be_stopped(browser, home, tiny):
    script("train.py", *tiny, "--width", 288, "--out", "wide")
    with serving(browser, "wide/ckpt.pt", home / "my photos", "--flow-steps", 400) as new_tab:
        tab = new_tab()
        progress = tab.page.get_by_text("sampling - ")
        tab.page.wait_for_timeout(2000)
        assert "press New results" in tab.note() and not progress.count()
        tab.press("New results")
        progress.wait_for()
        tab.press("Stop")
        progress.wait_for(state="hidden")
        assert not tab.sources("Results")
        tab.press("New results")
        tab.until(lambda: len(tab.sources("Results")) == 8)


@pytest.mark.slow
def test_an_empty_folder_gets_one_sentence_and_a_model_that_draws_goes_on(browser, tiny_run):
    Path("empty").mkdir()
    with serving(browser, tiny_run / "ckpt.pt", "empty") as new_tab:
        tab = new_tab(is_empty=True)
        tab.page.get_by_text("holds no images").wait_for()
        tab.until(lambda: tab.note() == TOO_FEW)
