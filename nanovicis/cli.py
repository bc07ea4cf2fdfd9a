"""The command line: flags made from dataclasses of settings, and how errors reach the user."""

import argparse
import io
import math
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from nanovicis.distributed import destroy_process_group
from nanovicis.files import UserError, expanded

T = TypeVar("T")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(setting: Field[Any]) -> Any:
    """int, for int or `int | None` or Sequence[int]."""
    kind = setting.type
    while get_args(kind):
        kind = get_args(kind)[0]
    return kind


def checked(setting: Field[Any], value: Any) -> Any:
    """A value from a flag or from Python, as its setting's type and within its range."""
    if value is None is setting.default:
        return None
    if isinstance(value, list | tuple):
        values = [checked(setting, one) for one in value]
        return [match for one in values for match in (expanded(one) if isinstance(one, Path) else [one])]
    kind, rules = value_type(setting), setting.metadata
    value = kind(value)
    if kind is Path:
        return value.expanduser()  # the shell leaves the ~ of --out=~/runs alone
    fault = f"{flag(setting.name)} is {value}: make it"
    if kind is str:
        if value not in rules.get("choices", [value]):
            raise UserError(f"{fault} one of {', '.join(rules['choices'])}.")
        return unicodedata.normalize("NFC", value)
    if not math.isfinite(value):
        raise UserError(f"{fault} a finite number.")
    if value < rules.get("least", -math.inf):
        raise UserError(f"{fault} at least {rules['least']}.")
    if value <= rules.get("above", -math.inf):
        raise UserError(f"{fault} above {rules['above']}.")
    if value > rules.get("most", math.inf):
        raise UserError(f"{fault} at most {rules['most']}.")
    return value


def pick(record: Any, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the flags that are settings of a dataclass, each checked."""
    picked = {}
    for setting in (setting for setting in fields(record) if setting.name in flags):
        value = flags[setting.name]
        if get_origin(setting.type) is Sequence:
            value = [value] if isinstance(value, str | Path) else list(value)
        picked[setting.name] = checked(setting, value)
    return picked


def from_flags(record: Callable[..., T], flags: Mapping[str, Any]) -> T:
    return record(**pick(record, flags))


class Switch(argparse.Action):
    """--name or --no-name. The standard one takes a name that starts with no- for the second."""

    def __call__(self, parser: object, namespace: object, values: object, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, option_string == self.option_strings[0])


def defaults(setting: Field[Any], presets: Mapping[str, object]) -> str:
    """In words, for the help."""
    by_value = defaultdict(list)
    for name, preset in presets.items():
        by_value[getattr(preset, setting.name, setting.default)].append(name)
    if len(by_value) > 1:
        return " (" + "; ".join(f"{', '.join(names)}: {value}" for value, names in by_value.items()) + ")"
    default = next(iter(by_value), setting.default)
    default = " ".join(map(str, default)) if isinstance(default, tuple) else default
    return "" if default in (None, "") else f" (default: {default})"


def parse_flags(
    description: str | None, *records: Any, common: Sequence[str] = (), presets: Mapping[str, object] | None = None
) -> dict[str, Any]:
    """The flags that were given, and no others, so that a preset or a checkpoint can supply the rest.

    The help opens with those that are `common`.
    """
    parser = argparse.ArgumentParser(
        usage="%(prog)s [flags]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    more = parser.add_argument_group("more options") if common else parser
    settings = {setting.name: setting for record in records for setting in fields(record)}
    for name in dict.fromkeys([*common, *settings]):
        setting = settings[name]
        meaning = setting.metadata.get("meaning", "") + defaults(setting, presets or {})
        spellings = [flag(name)]
        if value_type(setting) is bool:
            spellings.append(flag(f"no_{name}"))
            how: dict[str, Any] = {"action": Switch, "nargs": 0}
        else:
            how = {"type": value_type(setting), "metavar": "|".join(setting.metadata.get("choices", "X"))}
            how["nargs"] = "+" if get_origin(setting.type) is Sequence else None
            how["action"] = setting.metadata.get("action")  # what repeating the flag does
        if setting.metadata.get("flag", True):
            (parser if name in common else more).add_argument(*spellings, help=meaning.replace("%", "%%"), **how)
    return vars(parser.parse_args())


def is_out_of_memory(error: BaseException) -> bool:
    """In the words of CUDA, Linux and Windows."""
    words = "out of memory", "allocate memory", "not enough memory"
    return isinstance(error, MemoryError) or any(some in str(error) for some in words)


def run_script(main: Callable[[], object], memory_advice: str = "close other programs") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack the letters of a folder's name
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(f"Error: out of memory; {memory_advice}.")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    destroy_process_group()
