"""Fetch a published file that is not on the hub."""

import io
import shutil
from http.client import HTTPException, IncompleteRead
from urllib.request import urlopen

from tqdm.utils import CallbackIOWrapper

from nanovicis.distributed import progress
from nanovicis.files import UserError

TIMEOUT = 60  # seconds of silence


def download(url: str, way_on: str) -> bytes:
    """`way_on` says what to do without it."""
    contents = io.BytesIO()
    try:
        with urlopen(url, timeout=TIMEOUT) as answer:
            with progress(None, "downloading", total=answer.length, unit="B", unit_scale=True) as bar:
                shutil.copyfileobj(CallbackIOWrapper(bar.update, answer), contents)
            if answer.length:  # what is left of the length that the server promised
                raise IncompleteRead(contents.getvalue(), answer.length)
    except (OSError, HTTPException) as error:
        raise UserError(f"Cannot download {url} ({error}): {way_on}.") from error
    return contents.getvalue()
