"""What the scripts stand on, and a student may skip. Installed, the package also holds the scripts themselves."""

import os
import sys
from typing import Any

# Torch reads these as it loads, so the scripts import this package first. Its threads then spin only briefly before
# they sleep: longer crawls on a busy laptop, and not at all wastes a second core. Only GNU's OpenMP, which torch has on
# Linux, reads the spin count; elsewhere the policy alone would make them sleep at once.
if sys.platform == "linux" and "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "2500")


def __getattr__(name: str) -> Any:
    """`from nanovicis import Sampler`. It is imported on demand, since sample.py imports this package."""
    if name != "Sampler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sample import Sampler

    return Sampler
