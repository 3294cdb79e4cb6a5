"""Config files: finding them, composing them, and working out each stage's settings."""

import re
import shutil
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from tracetune.data.files import read_text
from tracetune.errors import InputError

type Config = dict[str, Any]


def shipped() -> dict[str, Path]:
    """The configs that come with tracetune, by name."""
    root = Path(str(files("tracetune.configs")))
    paths = sorted([*root.glob("*.yaml"), *root.glob("paper/*.yaml")])
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in paths}


def copy_configs(folder: Path) -> Path:
    """Copy the shipped configs, Accelerate's and W&B's among them, to a new folder."""
    ignored = shutil.ignore_patterns("__*")
    try:
        return shutil.copytree(str(files("tracetune.configs")), folder, ignore=ignored)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Name a new folder.") from error


def load_config(name: str | Path, within: tuple[Path, ...] = ()) -> Config:
    """A file or a shipped config, laid over those that it `extends`."""
    beside = within[-1].parent / name if within else Path(name)
    path = beside if beside.is_file() else shipped().get(str(name))
    if path is None:
        raise InputError(
            f"There is no config '{name}'. Give a file, or one of: {', '.join(shipped())}."
        )
    if path.resolve() in within:
        raise InputError(f"{path} extends itself. Remove the loop.")
    try:
        config = get_loader("yaml")(read_text(path)) or {}  # PyYAML's own reads 5e-5 as text
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no settings. Write a `name: value` on each line.")
    parents = config.pop("extends", [])
    merged: Config = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        merged = merge(merged, load_config(parent, (*within, path.resolve())))
    return merge(merged, config)


def merge(base: Config, changes: Config) -> Config:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if nested else value
    return merged


def stages(config: Config) -> dict[str, Config]:
    """As listed, except that a stage follows those that it uses. One set to null is left out."""
    listed = {name: stage for name, stage in config["stages"].items() if stage is not None}
    ordered: dict[str, Config] = {}

    def add(name: str, users: tuple[str, ...]) -> None:
        if name not in listed or name in users:
            raise InputError(
                f"The stage '{users[-1]}' uses '{name}', which is missing or uses it in turn. "
                "Name another stage."
            )
        if not isinstance(listed[name], dict) or "command" not in listed[name]:
            raise InputError(f"The stage '{name}' has no `command`. Give one, or check its name.")
        for value in listed[name].values():
            for item in value if isinstance(value, list) else [value]:
                if used := reference(item):
                    add(used.parts[0], (*users, name))
        ordered[name] = listed[name]

    for name in listed:
        add(name, ())
    return ordered


def stage_settings(config: Config, name: str, accepted: set[str]) -> Config:
    """The shared settings that a stage accepts, then its own, with `stage:` paths filled in."""

    def resolve(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(resolve, value))
        return str(config["out"] / path) if (path := reference(value)) else value

    settings = {key: value for key, value in config.items() if key in accepted}
    own = {key: resolve(value) for key, value in config["stages"][name].items() if key != "command"}
    return settings | {"out": str(Path(config["out"], name))} | own


def reference(value: Any) -> Path | None:
    match = isinstance(value, str) and re.fullmatch(r"stage:(\w.*)", value)
    return Path(match[1]) if match else None
