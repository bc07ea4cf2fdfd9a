"""The page of `sample.py --web`: the real command, asked over HTTP and driven in the Chromium that is on PATH."""

import base64
import io
import json
import os
import shutil
import signal
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
from helpers import COLOURS, POSIX, ROOT, finish, free_port, refusal, script, start, write_photos
from PIL import Image

from nanovicis.datasets.feature_cache import file_digest
from nanovicis.extras.page_pictures import picture_id
from toy import make_shapes

OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
MARKUP = "<img src=x onerror=alert(1)> &amp;"
in_a_browser = pytest.mark.slow


def test_without_flask_the_flag_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "flask", None)
    monkeypatch.delitem(sys.modules, "nanovicis.extras.page", raising=False)
    assert "pip install flask" in refusal("sample.py", "--ckpt", "not loaded.pt", "--web", ".")


def id_of(path):
    return picture_id(file_digest(Path(path).read_bytes()))


class Server:
    """With no display, a text browser that would leave a mark, and a proxy that is dead."""

    def __init__(self, ckpt, folder, *flags, port=0):
        pytest.importorskip("flask")
        self.temporary, dead = Path("temporary").resolve(), f"http://127.0.0.1:{free_port()}"
        self.temporary.mkdir(exist_ok=True)
        around = {"TMPDIR": str(self.temporary), "http_proxy": dead, "all_proxy": dead, "no_proxy": "", "DISPLAY": ""}
        around |= {"WAYLAND_DISPLAY": "", "BROWSER": "touch" if sys.platform == "linux" else "true"}
        self.words = ROOT / "sample.py", "--ckpt", ckpt, "--web", folder, *flags
        with mock.patch.dict(
            os.environ, around | {"BROWSER": f"{around['BROWSER']} opened %s", "PYTHONUNBUFFERED": ""}
        ):
            self.process, self.said = start(*self.words, "--port", port), ""
        while "The page is at" not in self.said:
            self.said += (line := self.process.stdout.readline())
            assert line, self.said
        self.address = self.said.split("The page is at ")[1].split()[0]

    def __enter__(self):
        return self

    def __exit__(self, fault, *_):
        if fault or self.process.poll() is not None:
            return self.process.kill()
        self.process.send_signal(signal.SIGINT)
        said = finish(self.process)
        assert "Traceback" not in said and "Warning" not in said, said

    def restart(self):
        self.process.kill(), self.process.wait()
        self.__init__(self.words[2], *self.words[4:], port=urlsplit(self.address).port)

    def ask(self, path, body=None, **headers):
        """The status and the answer."""
        headers = {name.replace("_", "-"): text for name, text in headers.items()}
        try:
            with build_opener(ProxyHandler({})).open(Request(self.address + path, body, headers)) as answer:
                return answer.status, answer.read()
        except HTTPError as error:
            return error.code, error.read()

    def draw(self, context, query, seed=0):
        question = json.dumps({"pairs": [[context, query]], "seed": seed}).encode()
        return list(map(json.loads, self.ask("draw", question, Content_Type="application/json")[1].splitlines()))


# The server.


@POSIX
def test_it_serves_pictures_by_digest_to_the_names_that_it_was_given_and_nothing_else(retrieval_run):
    folder = write_photos(Path("photos"), seed=2)
    (folder / "diary.txt").write_text("private")
    flags = "--host", "127.0.0.1", "hub.example", "--samples", 4
    with socket.create_server(("127.0.0.1", 0)) as busy:
        server = Server(retrieval_run / "ckpt.pt", folder, *flags, port=busy.getsockname()[1])
    with server:
        photo, octets = folder / "animal/cat/0.png", {"Content_Type": "application/octet-stream"}
        assert "is busy" in server.said and server.ask(f"original/{id_of(photo)}") == (200, photo.read_bytes())
        for name in "diary.txt", "..%2Fdiary.txt", "animal/cat/0.png", id_of(folder / "diary.txt"):
            assert {server.ask(f"{kind}/{name}")[0] for kind in ("thumbnail", "full", "original")} == {404}
        statuses = [server.ask("about", Host=host)[0] for host in ("localhost:9", "HUB.example", "other.example", "[")]
        assert statuses == [200, 200, 403, 403]

        assert server.ask("drop", photo.read_bytes(), Content_Type="text/plain")[0] == 415  # as a form would send it
        assert server.ask("draw", b"{}", Content_Type="text/plain")[0] == 415
        assert server.ask("drop", b"x", Content_Length=str(65 * 10**6), **octets)[0] == 413
        status, answer = server.ask(f"drop?name={photo}", b"", **octets)  # an empty file's name is no path
        assert status == 400 and b"is not a JPEG" in answer
        assert "Give a set of 2 to 64" in server.draw([id_of(photo)], id_of(photo))[0]["error"]
        assert "is missing" in server.draw([id_of(photo), "0" * 16], id_of(photo))[-1]["error"]

        key = id_of(photo)
        shutil.copy(folder / "vehicle/bus/0.png", photo)
        assert server.ask(f"original/{key}")[0] == 404


@POSIX
@pytest.mark.parametrize("run", ["tiny_run", "toy_run", "retrieval_run"])
def test_it_gives_what_the_command_line_gives(home, request, run):
    ckpt, folder = request.getfixturevalue(run) / "ckpt.pt", home / "my photos/val"
    *context, query = sorted(folder.rglob("*.png"))[::13]
    finds = ["--gallery", folder] * (run == "retrieval_run")
    script("sample.py", "--ckpt", ckpt, "--context", *context, "--query", query, "--seed", 5, *finds)
    with Server(ckpt, folder) as server:
        results = [
            x for event in server.draw([*map(id_of, context)], id_of(query), 5) for x in event.get("results", ())
        ]
    assert len(results) == 8
    for n, result in enumerate(results):
        expected = Image.open(f"samples/{n}.png")
        if finds:
            assert np.abs(mean_colour(Image.open(folder / result["name"])) - mean_colour(expected)).max() < 4
        else:
            np.testing.assert_allclose(drawn(result["url"]), expected, atol=1)


def drawn(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def mean_colour(picture):
    return np.asarray(picture.convert("RGB")).mean((0, 1))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is always a display")
def test_it_starts_no_text_browser_and_a_closed_terminal_leaves_nothing(home, tiny_run):
    with Server(tiny_run / "ckpt.pt", home / "my photos") as server:
        photo = write_photos(Path("mine"), seed=9) / "animal/cat/0.png"
        server.ask("drop?name=a.png", photo.read_bytes(), Content_Type="application/octet-stream")
        assert server.ask(f"thumbnail/{id_of(photo)}")[0] == 200
        server.process.send_signal(signal.SIGHUP), server.process.wait()
    left = [path for folder in (server.temporary, Path("cache/thumbnails")) for path in folder.rglob("*")]
    assert not any(map(Path.is_file, left)) and not Path("opened").exists()


# The page. Each test opens it afresh.


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE.split())


@contextmanager
def opened(browser, server, width=1280):
    """A tab, which may ask no other host for anything and throw no error."""
    window, asked, faults = browser.new_context(viewport={"width": width, "height": 720}), [], []
    window.on("request", lambda request: asked.append(request.url))
    window.on("weberror", lambda error: faults.append(error.error))
    with window:
        yield Tab(window.new_page(), server.address)
    assert {urlsplit(url).hostname for url in asked if not url.startswith("data:")} == {"127.0.0.1"} and not faults


class Tab:
    def __init__(self, page, address):
        self.page = page
        page.goto(address)
        self.until(self.hint)

    def until(self, is_done):
        deadline = time.monotonic() + 30
        while not is_done():
            assert time.monotonic() < deadline, self.page.inner_text("body")
            self.page.wait_for_timeout(20)

    def hint(self):
        return self.page.inner_text("#hint")

    def ids(self, place):
        return self.page.locator(f"{place} .tile").evaluate_all("tiles => tiles.map(tile => tile.dataset.id)")

    def rows(self):
        """Of each row: its set, its query, and its results."""
        read = """rows => rows.map(row => ['.sets', '.queries', '.answers > :first-child'].map(
            part => [...row.querySelectorAll(`${part} .tile`)].map(tile => tile.dataset.id ?? tile.firstChild.src)))"""
        return self.page.locator(".row").evaluate_all(read)

    def answer(self):
        """The results, once the first row is that of the choice."""
        choice = self.ids("#set") + self.ids("#set2"), self.ids("#query") + self.ids("#query2")
        self.until(lambda: [(*row[:2], bool(row[2])) for row in self.rows()[:1]] == [(*choice, True)])
        self.until(lambda: not self.page.locator(".state").first.is_visible())
        return self.rows()[0][2]

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def aim_at(self, part):
        self.page.get_by_role("radio", name=part, exact=True).check()

    def tile(self, path):
        return self.page.locator(f"#folder [data-id='{id_of(path)}']")

    def click(self, *paths):
        for path in paths:
            if not self.tile(path).count():
                self.page.fill("#search", path.name)
            self.tile(path).click()

    def choose(self, context, query):
        self.click(*context)
        self.aim_at("Query")
        self.click(query)

    def drop(self, place, *paths):
        files = [[path.name, base64.b64encode(path.read_bytes()).decode()] for path in paths]
        make = """files => {
            const dragged = new DataTransfer();
            for (const [name, text] of files)
                dragged.items.add(new File([Uint8Array.from(atob(text), x => x.charCodeAt())], name));
            return dragged;
        }"""
        self.page.locator(place).dispatch_event("drop", {"dataTransfer": self.page.evaluate_handle(make, files)})

    def all_show(self, place):
        return self.page.locator(f"{place} img").evaluate_all("images => images.every(image => image.naturalWidth)")


@pytest.fixture(scope="module")
def library(home):
    """Five albums, each with the same names. A photo of each has 12 megapixels, and one of those is a HEIC."""
    root = write_photos(home / "library", [f"album {n}" for n in range(5)], count=30, seed=2)
    for n, colour in enumerate(COLOURS[:5]):
        pixels = np.uint8(colour + np.random.RandomState(n).uniform(-40, 40, (30, 40, 3)))
        picture = Image.fromarray(pixels).resize((4000, 3000), Image.Resampling.NEAREST)
        picture.save(root / f"album {n}/IMG_1.{'jpg' if n else 'heic'}", quality=60)
    (root / "album 1/0.png").rename(root / "album 1" / f"{MARKUP}.png")
    (root / "album 1/1.png").rename(root / "album 1" / os.fsdecode(b"caf\xe9.png"))
    return root


@pytest.fixture
def finder(browser, home, library, retrieval_run):
    with Server(
        retrieval_run / "ckpt.pt", shutil.copytree(library, Path("library")), "--cache", home / "cache"
    ) as server:
        yield server


@pytest.fixture
def tab(browser, finder):
    with opened(browser, finder) as tab:
        yield tab


def large(*albums):
    return [next(Path(f"library/album {n}").glob("IMG_1.*")) for n in albums]


@pytest.fixture(scope="module")
def trained_toy(browser, tmp_path_factory):
    """A folder that holds runs/toy and data/toy. NANOVICIS_TOY names one, and saves minutes."""
    if given := os.environ.get("NANOVICIS_TOY"):
        return ROOT / given
    home = tmp_path_factory.mktemp("toy")
    script("toy/make_shapes.py", "--out", home / "data/toy")
    script("train.py", "--data", home / "data/toy", "--out", home / "runs/toy", "--cache", home / "cache")
    return home


def colour_of(url):
    """Of a toy's shape, by its brightest pixels."""
    pixels = np.asarray(drawn(url), float).reshape(-1, 3)
    inside = np.median(pixels[pixels.sum(1) > 0.85 * pixels.sum(1).max()], axis=0)
    return min(make_shapes.COLOURS, key=lambda name: np.abs(inside - make_shapes.COLOURS[name]).sum())


def place_of(url):
    return np.asarray(drawn(url).convert("L").resize((3, 3), Image.Resampling.BOX)).argmax()


@in_a_browser
def test_three_reds_and_a_blue_query_give_blue_and_an_example_keeps_the_query(browser, trained_toy):
    toy = trained_toy / "data/toy"
    reds = [toy / f"{name}-red.png" for name in ("ring-2-0", "cross-5-4", "square-0-7")]
    with Server(trained_toy / "runs/toy/ckpt.pt", toy) as server, opened(browser, server) as tab:
        tab.choose(reds, query := toy / "square-6-8-blue.png")
        assert list(map(colour_of, blues := tab.answer())).count("blue") >= 7
        assert "agrees on colour;" in tab.page.inner_text(".row")
        tab.press("position")
        assert list(map(place_of, tab.answer())).count(8) >= 7 and tab.ids("#query") == [id_of(query)]
        assert tab.rows()[1] == [[*map(id_of, reds)], [id_of(query)], blues]  # one query, under two sets

        tab.press("Add a second set")
        tab.press("colour")
        make_shapes.draw("cross", 6, 0, "green").resize((72, 72)).save("mine.png")
        tab.drop("#query2", Path("mine.png"))
        tab.until(lambda: tab.ids("#query2"))
        both = tab.answer()
        assert sum((colour_of(url), place_of(url)) == ("green", 8) for url in both) >= 6
        tab.press("New results")
        tab.until(lambda: tab.answer() != both)


@in_a_browser
def test_a_first_click_begins_the_set_and_the_page_says_what_is_missing(tab):
    assert not tab.ids("#set") and "The set is empty" in tab.hint() and "about five" in tab.hint()
    tab.click(*large(0))
    assert tab.ids("#set") == [id_of(*large(0))] and "needs a second picture" in tab.hint()
    tab.click(*large(1))
    assert "The query is missing. Select Query" in tab.hint()
    tab.press("Clear (Set)")
    assert not tab.ids("#set") and not tab.page.locator("[data-mark]").count()
    tab.drop("#results", *large(2))  # it misses both boxes
    tab.until(lambda: tab.ids("#set") == [id_of(*large(2))])


@in_a_browser
def test_chosen_pictures_are_marked_and_quick_clicks_act_on_those_that_were_clicked(tab):
    tab.page.fill("#search", "IMG")
    tab.choose(context := large(0, 1, 2, 3), query := large(4)[0])
    assert [tab.tile(path).get_attribute("data-mark") for path in [*context, query]] == ["set"] * 4 + ["query"]
    tab.page.evaluate("[...document.querySelectorAll('#set .tile')].slice(0, 2).forEach(tile => tile.click())")
    assert tab.ids("#set") == [*map(id_of, context[2:])] and not tab.tile(context[0]).get_attribute("data-mark")
    tab.page.locator("#set .tile").first.dblclick()
    assert tab.ids("#set") == [id_of(context[3])]
    tab.page.go_back()
    assert tab.ids("#set") == [*map(id_of, context[2:])]
    assert tab.answer() and len(tab.rows()) == 1  # a set that is being built has one row


@in_a_browser
def test_a_drop_only_adds_and_what_a_restart_has_lost_is_marked(tab, finder):
    mine = sorted(write_photos(Path("mine"), count=1, seed=7).rglob("*.png"))
    Path("notes & <b>.png").write_text("no picture")
    tab.drop("#set", mine[0], Path("notes & <b>.png"), *large(1))
    tab.until(lambda: "notes & <b>.png is not a JPEG" in tab.hint())
    tab.drop("#set", mine[0], mine[1])
    tab.until(lambda: tab.ids("#set") == [*map(id_of, [mine[0], *large(1), mine[1]])])
    tab.page.fill("#search", "IMG")
    for place in "#query", "#query", "#set":
        tab.tile(*large(2)).drag_to(tab.page.locator(place))
    assert tab.ids("#query") == tab.ids("#set")[3:] == [id_of(*large(2))] and len(tab.answer()) == 8

    finder.restart()
    tab.page.reload()
    tab.until(lambda: tab.page.locator("#set .missing").count() == 2 and "is missing" in tab.page.inner_text(".row"))
    tab.drop("#set", *mine[:2])
    assert len(tab.answer()) == 8 and not tab.page.locator(".missing").count()


@in_a_browser
def test_after_a_restart_and_in_six_tabs_results_stand_beside_what_made_them(tab, finder):
    tab.choose(large(0, 3), *large(1))
    first = tab.answer()
    others = [Tab(tab.page.context.new_page(), tab.page.url) for _ in range(6)]
    assert all(other.answer() == first for other in others)
    finder.restart()
    others[0].aim_at("Query"), others[0].click(*large(4))
    tab.press("New results")
    tab.until(lambda: tab.answer() != first)
    for one, album, seed in (tab, 1, 1), (others[0], 4, 0):
        *_, expected, _ = filter(None, finder.draw([*map(id_of, large(0, 3))], id_of(*large(album)), seed))
        assert one.answer() == [photo["id"] for photo in expected["results"]]


@in_a_browser
def test_a_found_photo_opens_whole_shows_its_path_and_saves_as_the_original(tab):
    for path in Path("library").glob("album [01]/*.png"):
        path.unlink()
    tab.choose(large(0, 1), *large(2))
    tab.answer()
    for place, path in enumerate(large(0, 1)):
        tab.page.locator(".sets .tile").nth(place).click()
        tab.until(lambda: tab.page.evaluate("large.naturalWidth") == 4000)
        assert tab.page.inner_text("#path") == f"album {place}/{path.name}"
        with tab.page.expect_download() as saved:
            tab.page.get_by_role("link", name="Save").click()
        assert saved.value.suggested_filename == path.name and saved.value.path().read_bytes() == path.read_bytes()
        tab.page.keyboard.press("Escape")
    tab.page.locator(".answers .tile").last.click()
    assert id_of(Path("library", tab.page.inner_text("#path"))) == tab.ids(".answers")[-1]


@in_a_browser
def test_a_moved_photo_and_odd_names_leave_the_others_showing(browser, library, retrieval_run):
    shutil.copytree(library / "album 1", "library/album 1")
    with Server(retrieval_run / "ckpt.pt", "library", "--samples", 28) as server:
        Path("library/album 1/2.png").rename("moved.png")
        with opened(browser, server) as tab:
            *context, query = (Path(f"library/album 1/{n}.png") for n in (3, 4, 5))
            tab.choose(context, query)
            assert len(tab.answer()) == 28 and len(tab.ids("#folder")) == 31
            titles = tab.page.locator(".answers .tile").evaluate_all("tiles => tiles.map(tile => tile.title)")
            assert {f"album 1/{MARKUP}.png", "album 1/caf\ufffd.png"} < set(titles)
            tab.until(lambda: tab.page.locator("#folder .missing").count() == 1)
            tab.until(
                lambda: tab.all_show("#folder .tile:not(.missing)") and not tab.page.locator("img[src=x]").count()
            )


@in_a_browser
def test_thumbnails_are_made_once_and_the_folder_scrolls_and_is_searched(browser, tab, finder):
    tab.page.locator("#folder .tile").last.scroll_into_view_if_needed()
    tab.until(lambda: len(tab.ids("#folder")) == 155)
    tab.page.fill("#search", "img_1")
    tab.until(lambda: tab.ids("#folder") == [*map(id_of, large(*range(5)))] and tab.all_show("#folder"))
    tab.page.fill("#search", "ALBUM 3 img")
    assert tab.ids("#folder") == [id_of(*large(3))]

    keys = [*map(id_of, large(*range(5)))]
    finder.restart()
    for path in large(*range(5)):
        path.unlink()  # so none can be opened again
    with opened(browser, finder) as other:
        other.page.goto(f"{finder.address}#set={'.'.join(keys[:4])}&query={keys[4]}")
        other.until(lambda: other.ids("#query") and other.answer() and other.all_show(".row"))


@in_a_browser
def test_a_slow_model_tells_its_progress_stops_at_once_and_loses_no_picture(browser, home, tiny):
    script("train.py", *tiny, "--width", 288, "--no-predict-target", "--out", "wide")
    flags = "--flow-steps", 600, "--samples", 50
    with Server("wide/ckpt.pt", home / "my photos", *flags) as server, opened(browser, server) as tab:
        *context, query = sorted((home / "my photos/val").rglob("0.png"))
        tab.choose(context, query)
        assert "Press Draw" in tab.hint() and not tab.rows()
        tab.press("Draw")
        tab.until(lambda: "Picture 2 of 50, step" in tab.page.inner_text("#results"))
        other = Tab(tab.page.context.new_page(), tab.page.url)
        other.press("Draw")
        other.until(lambda: "drawing for another tab" in other.page.inner_text("#results"))

        tab.press("Stop")
        tab.until(lambda: "Stopped" in tab.page.inner_text("#results"))
        finished = tab.rows()
        other.press("Draw")  # it is not refused now, and does not wait for the 50
        other.until(lambda: "Picture 1 of 50, step" in other.page.inner_text("#results"))
        other.page.close()
        tab.page.reload()
        tab.until(lambda: tab.rows() == finished)
    saved = {Image.open(path).tobytes() for path in Path("samples").glob("drawn-*.png")}
    assert 1 <= len(finished[0][2]) < 50 and {drawn(url).tobytes() for url in finished[0][2]} <= saved


@in_a_browser
def test_it_works_by_keyboard_under_a_prefix_in_half_a_screen(browser, finder):
    def strip_prefix(route):
        assert "/proxy/7860/" in route.request.url
        route.fulfill(response=route.fetch(url=route.request.url.replace("proxy/7860/", "")))

    with opened(browser, finder, width=640) as tab:
        tab.page.route("**/*", strip_prefix)
        tab = Tab(tab.page, f"{finder.address}proxy/7860/")
        tab.page.focus("#search")
        for key in "Tab", "Enter", "ArrowRight", "Space", "ArrowDown", "Enter":
            tab.page.keyboard.press(key)
        tab.page.get_by_role("radio", name="Set", exact=True).press("ArrowRight")
        tab.page.focus("#search")
        for key in "Tab", "ArrowRight", "Enter":
            tab.page.keyboard.press(key)
        assert len(tab.ids("#set")) == 3 and len(tab.answer()) == 8
        tab.until(lambda: tab.all_show(".answers > :first-child"))
        assert tab.page.evaluate("(x => x.scrollWidth <= innerWidth && x.scrollHeight <= innerHeight)(document.body)")
        tab.page.unroute_all(behavior="ignoreErrors")


@in_a_browser
def test_an_empty_folder_gets_one_sentence_and_a_model_that_draws_goes_on(browser, tiny_run):
    Path("empty").mkdir()
    with Server(tiny_run / "ckpt.pt", "empty") as server, opened(browser, server) as tab:
        assert "holds no images" in tab.page.inner_text("#complaint")
        *context, query = sorted(write_photos(Path("mine"), count=1).rglob("*.png"))
        tab.drop("#set", *context), tab.drop("#query", query)
        tab.until(lambda: len(tab.ids("#set")) == 4 and tab.ids("#query"))
        assert len(tab.answer()) == 8
