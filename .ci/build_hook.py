"""Builds the wheel. A clone says `from model import`; installed, the same files say `from nanovicis.model import`."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SCRIPTS = ["model", "data", "train", "sample", "eval", "export"]
FLAT_IMPORT = re.compile(rf"^( *from )(?=({'|'.join(SCRIPTS)}|toy\.\w+) import )", re.M)


class OnePackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise ValueError("An editable install would shadow your own model.py and data.py: work in the clone.")
        root, self.scratch = Path(self.root), TemporaryDirectory()
        for path in [
            *(root / f"{name}.py" for name in SCRIPTS),
            *root.glob("toy/*.py"),
            *root.glob("nanovicis/**/*.py"),
        ]:
            name = path.relative_to(root).as_posix().removeprefix("nanovicis/")
            copy = Path(self.scratch.name, name.replace("/", "."))
            copy.write_text(FLAT_IMPORT.sub(r"\1nanovicis.", path.read_text("utf-8")), "utf-8")
            build_data["force_include"][str(copy)] = f"nanovicis/{name}"
