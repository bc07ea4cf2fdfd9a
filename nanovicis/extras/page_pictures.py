"""The pictures that the page can show: a folder's, and those that were dropped on it. Each is known by its digest."""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import SupportsInt

from PIL import Image

from nanovicis.datasets.feature_cache import file_digest
from nanovicis.datasets.images import encoded, image_bytes, is_large, open_image
from nanovicis.datasets.listing import Files
from nanovicis.files import UserError, atomic_write

THUMBNAIL = 256  # pixels along the longer side
DROPPED_BYTES = 512e6  # beyond this, the files that were dropped first are forgotten


def picture_id(digest: SupportsInt) -> str:
    return f"{int(digest) % 2**64:016x}"


class Library:
    def __init__(self, listings: Sequence[Files], thumbnails: Path):
        """The `listings` have their digests. The thumbnails of their files are kept in that folder."""
        self.thumbnails = thumbnails
        self.dropped: dict[str, tuple[str, bytes]] = {}  # each with its name; they never reach the disk
        self.places: dict[str, list[tuple[Files, int]]] = defaultdict(list)  # several, if a picture has copies
        self.lock = threading.Lock()
        for files in listings:
            for row in files.rows():
                self.places[picture_id(files.digests[row])].append((files, row))

    def add(self, name: str, contents: bytes) -> str:
        """A file that was dropped. Returns its id."""
        open_image(name, contents)  # refuses what is no picture
        key = picture_id(file_digest(contents))
        with self.lock:
            self.dropped[key] = name, contents
            while sum(len(contents) for _, contents in self.dropped.values()) > DROPPED_BYTES:
                del self.dropped[next(iter(self.dropped))]
        return key

    def original(self, key: str) -> tuple[str, bytes]:
        """The name and the bytes of a picture's file."""
        for files, row in self.places.get(key, ()):
            with suppress(UserError):
                contents = image_bytes(files.path(row))
                if picture_id(file_digest(contents)) == key:  # or another file has taken its place
                    return shown_name(files, row).rpartition("/")[2], contents
        if dropped := self.dropped.get(key):
            return dropped
        if key in self.places:
            raise UserError(f"{shown_name(*self.places[key][0])} has moved or changed: choose another picture.")
        raise UserError("A picture is missing: take it out, or drop it in again.")

    def open(self, key: str, is_whole: bool = False) -> Image.Image:
        return open_image(*self.original(key), is_whole=is_whole)

    def thumbnail(self, key: str) -> bytes:
        """WebP. That of a folder's picture is made once, and outlives this process."""
        path = self.thumbnail_path(key)
        if key in self.places and path.exists():
            return path.read_bytes()
        picture = self.open(key)
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        contents = encoded(picture, "WEBP", lossless=max(picture.size) < 64, quality=85)
        if key in self.places:
            with suppress(UserError), atomic_write(path) as file:  # a full disk only makes the page slower
                file.write(contents)
        return contents

    def make_slow_thumbnails(self) -> None:
        """A large photo takes so long to decode that its thumbnail is made before it is asked for."""
        for key, [(files, row), *_] in self.places.items():
            with suppress(UserError):
                if not self.thumbnail_path(key).exists() and is_large(files.path(row)):
                    self.thumbnail(key)

    def thumbnail_path(self, key: str) -> Path:
        return self.thumbnails / f"{key}.thumbnail"  # no image's suffix, since the cache may lie among the data


def shown_name(files: Files, row: int) -> str:
    """Its path in the library, as text that a browser can take."""
    name = os.fsencode(files.names[row]).decode("utf-8", "replace")
    return "".join(letter if letter >= " " else " " for letter in name)
