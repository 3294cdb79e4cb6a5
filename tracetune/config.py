"""Config files: finding them, composing them, and working out each stage's settings."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from tracetune.data.files import read_text
from tracetune.errors import InputError

Config = dict[str, Any]

_REFERENCE = "stage:"


def shipped() -> dict[str, Path]:
    """The configs that come with tracetune, by name."""
    root = Path(str(files("tracetune.configs")))
    paths = sorted([*root.glob("*.yaml"), *root.glob("paper/*.yaml")])
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in paths}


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
        config = parse_yaml(read_text(path)) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no settings. Write a `name: value` on each line.")
    parents = config.pop("extends", [])
    merged: Config = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        merged = merge(merged, load_config(parent, (*within, path.resolve())))
    return merge(merged, config)


def parse_yaml(text: str) -> Any:
    return get_loader("yaml")(text)  # unlike PyYAML's, this reads 5e-5 as a number


def merge(base: Config, changes: Config) -> Config:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if nested else value
    return merged


def stages(config: Config) -> dict[str, Config]:
    """In order. A stage set to null is left out."""
    listed = {name: stage for name, stage in config["stages"].items() if stage is not None}
    for name, stage in listed.items():
        if not isinstance(stage, dict) or "command" not in stage:
            raise InputError(
                f"The stage '{name}' has no `command`. Give it one, or check its name."
            )
    return listed


def stage_settings(config: Config, name: str, accepted: set[str]) -> Config:
    """The shared settings that a stage accepts, then its own, with `stage:` paths filled in."""
    earlier = list(stages(config))[: list(stages(config)).index(name)]

    def resolve(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(resolve, value))
        if not (isinstance(value, str) and value.startswith(_REFERENCE)):
            return value
        path = Path(value.removeprefix(_REFERENCE))
        if not path.parts or path.parts[0] not in earlier:
            raise InputError(f"The stage '{name}' uses {value}. Name a stage that runs before it.")
        return str(config["out"] / path)

    settings = {key: value for key, value in config.items() if key in accepted}
    settings |= {"out": str(Path(config["out"], name)), **stages(config)[name]}
    return {key: resolve(value) for key, value in settings.items() if key != "command"}
