"""Run a chain of commands from one config, skipping the stages whose inputs have not changed.

usage: tracetune run [NAME_OR_FILE] [--config FILE] [--print_config] [--SETTING VALUE ...]

A setting such as --model, --data, --ood, --out or --seed goes to every stage that takes it and
does not set it itself. One such as --train.lr goes to the stage of that name. A config without
stages, or no config at all, runs the main job.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from tracetune import ranks
from tracetune.commands import accepted, parse_settings, script
from tracetune.config import Config, load_config, merge, stage_settings, stages
from tracetune.errors import InputError, UpToDate
from tracetune.progress import say
from tracetune.report.page import load_sections, show, write_page
from tracetune.report.run import superseding


def run_chain(config: str | Path = "main", **changes: Any) -> Path:
    """Run a config with some of its settings changed, and return the path of the report."""
    chain = _compose(config, changes)
    commands = {name: stage["command"] for name, stage in stages(chain).items()}
    known = {"stages"}.union(*map(accepted, commands.values()))
    if unknown := sorted(chain.keys() - known):
        raise InputError(f"No stage takes the setting '{unknown[0]}'. Check its spelling.")
    # Every stage's settings are checked before the first one starts.
    settings = {
        name: parse_settings(command, values=stage_settings(chain, name, accepted(command)))
        for name, command in commands.items()
    }

    token = superseding.set(True)
    try:
        for number, (name, command) in enumerate(commands.items(), 1):
            say(f"[{number}/{len(commands)}] {name}: {command}")
            try:
                script(command).main(settings[name])
            except UpToDate:
                say("Up to date.")
                if number == len(commands):
                    show(load_sections(Path(settings[name].out)))
    finally:
        superseding.reset(token)

    # The last stage holds the conclusion, so the page opens with it.
    *earlier, last = commands
    report = Path(chain["out"], "report.html")
    about = [str(chain[key]) for key in ("model", "data") if key in chain]
    ranks.on_main(
        lambda: write_page(
            report,
            " on ".join(about) or "tracetune",
            {name: load_sections(Path(settings[name].out)) for name in (last, *earlier)},
        )
    )
    say(f"Wrote {report}")
    return report


def main(arguments: Sequence[str]) -> None:
    name, changes = _parse(arguments)
    if changes.pop("help", False):
        print(__doc__)
    elif changes.pop("print_config", False):
        print(yaml.safe_dump(_compose(name, changes), sort_keys=False), end="")
    else:
        run_chain(name, **changes)


def _compose(name: str | Path, changes: Config) -> Config:
    config = load_config(name)
    if not any(isinstance(s, dict) and "command" in s for s in config.get("stages", {}).values()):
        config = merge(load_config("main"), config)
    config = merge({"out": f"runs/{Path(name).stem}"}, merge(config, changes))
    return {**config, "out": str(config["out"])}


def _parse(arguments: Sequence[str]) -> tuple[str, Config]:
    words: dict[str, list[str]] = {"config": []}
    current = words["config"]
    for argument in arguments:
        if flag := re.fullmatch(
            r"--([\w.-]+)(?:=(.*))?", "--help" if argument == "-h" else argument
        ):
            current = words.setdefault(flag[1], [])
            current += [] if flag[2] is None else [flag[2]]
        else:
            current.append(argument)
    name, *more = words.pop("config") or ["main"]
    if more:
        raise InputError("Give one config. It can name others under `extends`.")
    changes: Config = {}
    for key, given in words.items():
        # Each command's parser gives the words their types.
        value = given if len(given) > 1 else given[0] if given else True
        stage, _, setting = key.removeprefix("stages.").rpartition(".")
        changes = merge(changes, {"stages": {stage: {setting: value}}} if stage else {key: value})
    return name, changes
