"""`sample.py --web FOLDER`: the server of page.html, on which a set and a query are chosen by clicking on pictures.

The browser holds the choice, in its address. The server answers one question at a time, and keeps only caches.
"""

import errno
import io
import ipaddress
import json
import logging
import os
import socket
import sys
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from nanovicis.datasets.attributes import AGREES_ON
from nanovicis.datasets.folders import list_images
from nanovicis.datasets.images import encoded
from nanovicis.datasets.listing import Files
from nanovicis.distributed import print0
from nanovicis.extras.page_model import Answerer, Model, Pairs
from nanovicis.extras.page_pictures import Library, picture_id, shown_name
from nanovicis.extras.retrieval import Gallery
from nanovicis.files import UserError

try:
    from flask import Flask, Response, abort, request, send_file
    from werkzeug.serving import make_server
except ImportError as error:
    raise UserError("--web needs Flask: pip install flask") from error

UPLOAD_MB = 64
HEADERS = {  # the page asks no other host for anything, and no other site may show its pictures
    "Content-Security-Policy": "default-src 'none'; img-src 'self' data:; connect-src 'self'; frame-ancestors 'self'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_allowed(host: str, names: Sequence[str]) -> bool:
    """Another site can point a name of its own at this machine (DNS rebinding), but not a bare address."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name in ["localhost", *map(str.lower, names)] or bool(ipaddress.ip_address(name))
    return False


def checked_pairs(question: Any, most: int) -> Pairs:
    with suppress(KeyError, TypeError, ValueError):
        pairs = [(list(map(str, context)), str(query)) for context, query in question["pairs"]]
        is_seed = type(question["seed"]) is int and 0 <= question["seed"] < 2**63
        if is_seed and 1 <= len(pairs) <= most and all(2 <= len(context) <= 64 for context, _ in pairs):
            return pairs
    raise UserError("Give a set of 2 to 64 pictures, a query, and a whole number as the seed.")


def make_app(answerer: Answerer, about: dict[str, Any], hosts: Sequence[str]) -> Flask:
    """Both POSTs need a content type that no form can send, so another site's page cannot make them."""
    app, library = Flask(__name__, static_folder=None), answerer.library
    app.config["MAX_CONTENT_LENGTH"] = UPLOAD_MB * 10**6

    @app.before_request
    def refuse_other_names() -> None:
        if not is_allowed(request.headers.get("Host", ""), hosts):
            abort(403, "This page does not go by that host name: add the name to --host.")

    @app.after_request
    def with_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(UserError)
    def explain(error: UserError) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 404 if request.method == "GET" else 400

    @app.get("/")
    def page() -> Response:
        return Response(Path(__file__).with_name("page.html").read_bytes(), mimetype="text/html")

    @app.get("/about")
    def describe() -> dict[str, Any]:
        return about

    @app.get("/thumbnail/<key>")
    def thumbnail(key: str) -> Response:
        lasting = {"Cache-Control": "private, max-age=86400, immutable"} if key in library.places else {}
        return Response(library.thumbnail(key), mimetype="image/webp", headers=lasting)

    @app.get("/full/<key>")
    def full_size(key: str) -> Response:
        return Response(encoded(library.open(key, is_whole=True), "JPEG", quality=92), mimetype="image/jpeg")

    @app.get("/original/<key>")
    def original(key: str) -> Response:
        name, contents = library.original(key)
        return send_file(io.BytesIO(contents), "application/octet-stream", as_attachment=True, download_name=name)

    @app.post("/drop")
    def drop() -> dict[str, str]:
        if request.mimetype != "application/octet-stream":
            abort(415)
        return {"id": library.add(" ".join(request.args.get("name", "picture").split()), request.get_data())}

    @app.post("/draw")
    def draw() -> Response:
        question = request.get_json()
        events = answerer.ask(checked_pairs(question, about["mostPairs"]), question["seed"])
        response = Response((json.dumps(event) + "\n" for event in events), mimetype="application/x-ndjson")
        response.headers["X-Accel-Buffering"] = "no"  # or nginx would hold the progress back
        response.call_on_close(events.close)
        return response

    return app


def list_folder(model: Model, folder: Path) -> tuple[list[Files], str]:
    """Its listing, and then a gallery's if that lies elsewhere; and what is wrong with it."""
    galleries = [model.decoder.images.files] if isinstance(model.decoder, Gallery) else []
    if galleries and galleries[0].root == folder:
        return galleries, ""
    try:
        return [model.cache.read(list_images(folder)), *galleries], ""
    except UserError as error:  # pictures can still be dropped in
        print0(str(error))
        return [Files(folder, []), *galleries], str(error)


def examples_among(model: Model, library: Library) -> list[tuple[str, list[str]]]:
    """The set that the run kept for each concept, if its pictures are here."""
    prototypes = model.concept_prototypes
    examples = zip(prototypes.get("names", ()), prototypes.get("examples", ()), strict=False)
    sets = {name: list(dict.fromkeys(map(picture_id, digests[:-1].tolist()))) for name, digests in examples}
    return [(name, keys) for name, keys in sets.items() if library.places.keys() >= set(keys)]


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if port and error.errno == errno.EADDRINUSE:
            print0(f"Port {port} is busy, so the page takes another.")
            return listen(host, 0)
        raise UserError(f"Cannot listen on {host}, port {port} ({error.strerror}): change --host or --port.") from error


def serve(
    model: Model,
    folder: Path,
    hosts: Sequence[str],
    port: int,
    samples: int,
    guidance: float | None,
    seed: int,
    out: Path,
) -> None:
    """Until Ctrl-C. It listens on the first of the `hosts`."""
    listings, complaint = list_folder(model, folder)
    library, files = Library(listings, model.cache.folder / "thumbnails"), listings[0]
    answerer = Answerer(model, library, samples, guidance, out)
    about = {
        "pictures": [(picture_id(files.digests[row]), shown_name(files, row)) for row in files.rows()],
        "complaint": complaint,
        "examples": examples_among(model, library),
        "agrees": model.concept_prototypes.get("relation") == AGREES_ON,
        "mostPairs": 1 if answerer.gallery else 2,
        "savesIn": str(out) if answerer.is_slow else "",  # a slow model also waits for the button
        "seed": seed,
        "uploadMB": UPLOAD_MB,
    }
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with closing(listen(host := hosts[0], port)) as listener:
        server = make_server(host, 0, make_app(answerer, about, hosts), threaded=True, fd=listener.fileno())
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        address = f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}/"
        print0(f"The page is at {address} and Ctrl-C ends it.")
        threading.Thread(target=library.make_slow_thumbnails, daemon=True).start()
        # With no display, `webbrowser` would start a text browser in this terminal.
        if sys.platform in ("darwin", "win32") or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        try:
            server.serve_forever()
        finally:
            answerer.stop.set()
