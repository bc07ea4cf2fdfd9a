"""A setting is a field of a dataclass that states its own meaning and range. flags.py makes a flag of each."""

import math
from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any


def setting(default: Any, meaning: str, **rules: Any) -> Any:
    """The rules are `least`, `above` and `most` for a number, and `choices` for a word.

    `also` is a second name for its flag, and `flag=False` leaves it without one.
    """
    if unknown := set(rules) - {"least", "above", "most", "choices", "also", "flag"}:
        raise TypeError(f"A setting has no rule {min(unknown)}.")
    return field(default=default, metadata={"meaning": meaning, **rules})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names(record: Any) -> list[str]:
    """The settings of a dataclass."""
    return [one.name for one in fields(record)]


def among(values: Mapping[str, Any], record: Any) -> dict[str, Any]:
    """Those of the values that are settings of a dataclass."""
    return {name: values[name] for name in names(record) if name in values}


def check_ranges(record: Any) -> None:
    for one in fields(record):
        value = getattr(record, one.name)
        rules = one.metadata
        fault = f"{flag(one.name)} is {value}: make it"
        if "choices" in rules and value not in rules["choices"]:
            raise ValueError(f"{fault} one of {', '.join(rules['choices'])}.")
        if type(value) not in (int, float):
            continue
        if not math.isfinite(value):
            raise ValueError(f"{fault} a finite number.")
        if value < rules.get("least", -math.inf):
            raise ValueError(f"{fault} at least {rules['least']}.")
        if value <= rules.get("above", -math.inf):
            raise ValueError(f"{fault} above {rules['above']}.")
        if value > rules.get("most", math.inf):
            raise ValueError(f"{fault} at most {rules['most']}.")
