"""The commands, and their settings from flags and config files."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

import jsonargparse
from docstring_parser import parse_from_object

from tracetune.config import Config, load_config, stage_settings, stages
from tracetune.errors import InputError

COMMANDS = [
    "analyze heads",
    "analyze lens",
    "analyze mask",
    "analyze evaluate",
    "analyze compare",
    "analyze backtrace",
    "analyze knockout",
    "analyze failures",
    "analyze features",
    "analyze interchange",
    "analyze probes",
    "analyze das",
    "analyze neurons",
    "train ssft",
    "train rationales",
    "train sae",
    "train study",
    "train toy",
    "steer sweep",
    "steer fourier",
]


class _Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{message}\nSee `{self.prog} --help`.")


def script(command: str) -> ModuleType:
    if command not in COMMANDS:
        raise InputError(f"There is no command '{command}'. Use run, {', '.join(COMMANDS)}.")
    return import_module(f"tracetune.{command.replace(' ', '.')}")


def accepted(module: ModuleType) -> set[str]:
    return {field.name for field in fields(module.Settings)}


def parse_settings(
    module: ModuleType, flags: Sequence[str] = (), values: Config | None = None
) -> Any:
    """The command's settings: its defaults, then `values` or a --config, then the other flags."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--config", action="append", default=[])
    named, flags = early.parse_known_args(flags)
    values = dict(values or {})
    for name in named.config:
        values |= _for_command(module, name)

    settings = module.Settings
    lists = {name for name, hint in get_type_hints(settings).items() if get_origin(hint) is tuple}
    values = {
        k: [v] if k in lists and isinstance(v, str | int | float) else v for k, v in values.items()
    }
    parsed = _parser(module).parse_args([f"--config={json.dumps(values, default=str)}", *flags])
    given = {name: parsed[name] for name in accepted(module)}
    return settings(**{k: tuple(v) if k in lists else v for k, v in given.items()})


def _for_command(module: ModuleType, name: str) -> Config:
    """A chain's config gives a command the settings of the first stage that runs it."""
    config, command = load_config(name), _command(module)
    if "stages" not in config:
        return config
    config.setdefault("out", f"runs/{Path(name).stem}")
    for stage, settings in stages(config).items():
        if settings["command"] == command:
            return stage_settings(config, stage, accepted(module))
    raise InputError(f"No stage of {name} runs `{command}`. Add one, or use another config.")


def _command(module: ModuleType) -> str:
    path = Path(str(module.__file__)).resolve()
    return f"{path.parent.name} {path.stem}"


def _parser(module: ModuleType) -> _Parser:
    hints = get_type_hints(module.Settings)
    documented = [cls for cls in reversed(module.Settings.__mro__) if cls is not object]
    helps = {p.arg_name: p.description for cls in documented for p in parse_from_object(cls).params}
    parser = _Parser(prog=f"tracetune {_command(module)}", description=module.__doc__)
    parser.add_argument("--config", action="config", help="A YAML file of settings, or a chain's.")
    for field in sorted(fields(module.Settings), key=lambda field: field.default is not MISSING):
        options: dict[str, Any] = {"type": hints[field.name], "help": helps[field.name]}
        options |= {"required": True} if field.default is MISSING else {"default": field.default}
        if hints[field.name] is bool:
            options |= {"nargs": "?", "const": True}
        elif get_origin(hints[field.name]) is tuple:
            options |= {"type": get_args(hints[field.name])[0], "nargs": "*"}
            options |= {} if field.default is MISSING else {"default": list(field.default)}
        parser.add_argument(f"--{field.name}", **options)
    return parser
