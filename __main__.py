"""Run a script of an installed nanoVICIS: python -m nanovicis train --dataset toy"""

import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCRIPTS = {
    "make_shapes": "toy/make_shapes.py",
    **{name: f"{name}.py" for name in ("train", "sample", "eval", "export")},
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        print(f"usage: python -m nanovicis {'|'.join(SCRIPTS)} [flags]; each takes --help")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    sys.path.insert(0, str(HERE))
    runpy.run_path(str(HERE / SCRIPTS[sys.argv.pop(1)]), run_name="__main__")
