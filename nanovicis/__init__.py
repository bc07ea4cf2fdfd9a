"""What the scripts stand on, and a student may skip. Installed, the package also holds the scripts themselves."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`from nanovicis import Sampler`. It is imported on demand, since sample.py imports this package."""
    if name != "Sampler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sample import Sampler

    return Sampler
