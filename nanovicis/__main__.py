"""Run a script of an installed nanoVICIS: python -m nanovicis train --dataset toy"""

import runpy
import sys
from pathlib import Path

SCRIPTS = {name: f"toy.{name}" for name in ("make_shapes", "make_animals", "make_fashion")}
SCRIPTS |= {name: name for name in ("train", "sample", "eval", "export")}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        print(f"usage: python -m nanovicis {'|'.join(SCRIPTS)} [flags]; each takes --help")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    installed = Path(__file__).with_name("train.py").exists()
    script = SCRIPTS[sys.argv.pop(1)]
    runpy.run_module(f"nanovicis.{script}" if installed else script, run_name="__main__", alter_sys=True)
