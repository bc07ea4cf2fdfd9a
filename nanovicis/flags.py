"""Flags, made from dataclasses of settings. A script's `main` turns them back into those, and argparse ends there."""

import argparse
import typing
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar

from nanovicis.hierarchy import composed
from nanovicis.setting import among, flag

T = TypeVar("T")


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        return action.help if action.default is None else super()._get_help_string(action)


class Switch(argparse.Action):
    """--name or --no-name. The standard one takes a name that starts with no- for the second."""

    def __call__(self, parser: object, namespace: object, values: object, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, option_string == self.option_strings[0])


def path(text: str) -> Path:
    """The shell leaves the ~ of --out=~/runs alone."""
    return Path(text).expanduser()


def at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return int(text)

    return integer


def defaults(setting: Field[Any], presets: Mapping[str, object]) -> str:
    """In words, for the help."""
    by_value = defaultdict(list)
    for name, preset in presets.items():
        by_value[getattr(preset, setting.name, setting.default)].append(name)
    if len(by_value) > 1:
        return " (" + "; ".join(f"{', '.join(names)}: {value}" for value, names in by_value.items()) + ")"
    default = next(iter(by_value), setting.default)
    return "" if default in (None, "", ()) else f" (default: {default})"


def add_flags(parser: argparse.ArgumentParser, record: Any, presets: Mapping[str, object] | None = None) -> None:
    """A flag that is not given leaves no value, so that a preset or a checkpoint can supply one."""
    group = parser.add_argument_group(record.__doc__.partition("\n")[0].rstrip("."))
    for setting in fields(record):
        if not setting.metadata.get("flag", True) or parser.get_default(setting.name) == argparse.SUPPRESS:
            continue
        kind: Any = (typing.get_args(setting.type) or [setting.type])[0]
        spellings = [flag(setting.name)]
        if kind is bool:
            spellings.append(flag(f"no_{setting.name}"))
            how: dict[str, Any] = {"action": Switch, "nargs": 0}
        else:
            how = {"type": {Path: path, str: composed}.get(kind, kind), "choices": setting.metadata.get("choices")}
            spellings += [flag(setting.metadata["also"])] if "also" in setting.metadata else []
            how["metavar"] = None if how["choices"] else "X"
            how["nargs"] = "+" if typing.get_origin(setting.type) is Sequence else None
        meaning = setting.metadata.get("meaning", "") + defaults(setting, presets or {})
        group.add_argument(*spellings, default=argparse.SUPPRESS, help=meaning.replace("%", "%%"), **how)


def flags(description: str | None, *records: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=HelpFormatter, allow_abbrev=False)
    for record in records:
        add_flags(parser, record)
    return parser


def made_of(args: argparse.Namespace, record: Callable[..., T]) -> T:
    """A dataclass of settings, from the flags that were given."""
    return record(**among(vars(args), record))
