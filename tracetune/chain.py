"""Run a chain of commands from one config, skipping the stages whose inputs have not changed.

usage: tracetune run [NAME_OR_FILE] [--config FILE] [--print_config] [--SETTING VALUE ...]

A setting such as --model, --data, --ood, --out or --seed goes to every stage that takes it.
One such as --train.lr goes to the stage of that name. A config without stages, or no config
at all, runs the main job.
"""

import re
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from tracetune import ranks
from tracetune.commands import accepted, parse_settings, script
from tracetune.config import Config, load_config, merge, reference, stage_settings, stages
from tracetune.errors import InputError, UpToDate
from tracetune.progress import say
from tracetune.report.page import load_sections, show, write_page
from tracetune.report.run import as_parts


def run_chain(*configs: str | Path, **changes: Any) -> Path:
    """Run configs, each laid over the one before, with some settings changed.

    Returns the path of the report.
    """
    chain = _compose(configs, changes)
    commands = {name: stage["command"] for name, stage in stages(chain).items()}
    scripts = {name: script(command) for name, command in commands.items()}
    if unknown := sorted(
        chain.keys() - {"stages", "opening"}.union(*map(accepted, scripts.values()))
    ):
        raise InputError(f"No stage takes the setting '{unknown[0]}'. Check its spelling.")
    # The last stage usually holds the conclusion, so the page opens with it.
    if (opening := chain.get("opening", list(commands)[-1])) not in commands:
        raise InputError(f"There is no stage '{opening}' to open the report. Change `opening`.")
    # Every stage's settings are checked before the first one starts.
    settings = {
        name: parse_settings(module, values=stage_settings(chain, name, accepted(module)))
        for name, module in scripts.items()
    }

    with as_parts():
        for number, (name, command) in enumerate(commands.items(), 1):
            say(f"[{number}/{len(commands)}] {name}: {command}")
            try:
                scripts[name].main(settings[name])
            except UpToDate:
                say("Up to date.")
                if number == len(commands):
                    show(load_sections(Path(settings[name].out)))

    report = Path(chain["out"], "report.html")
    about = [str(chain[key]) for key in ("model", "data") if key in chain]
    ranks.on_main(
        lambda: write_page(
            report,
            " on ".join(about) or "tracetune",
            {name: load_sections(Path(settings[name].out)) for name in (opening, *commands)},
        )
    )
    say(f"Wrote {report}")
    return report


def main(arguments: Sequence[str]) -> None:
    names, changes = _parse(arguments)
    if changes.pop("help", False):
        print(__doc__)
    elif changes.pop("print_config", False):
        print(yaml.safe_dump(_compose(names, changes), sort_keys=False), end="")
    else:
        run_chain(*names, **changes)


def _compose(names: Sequence[str | Path], changes: Config) -> Config:
    config: Config = {"out": f"runs/{Path(names[0] if names else 'main').stem}"}
    config = reduce(merge, map(load_config, names), config)
    if not any(isinstance(s, dict) and "command" in s for s in config.get("stages", {}).values()):
        config = merge(load_config("main"), config)
    # A change for all stages overrides a stage's own value too, but not its use of another stage.
    for stage in stages(config).values():
        stage |= {key: changes[key] for key in stage.keys() & changes if not reference(stage[key])}
    config = merge(config, changes)
    return {**config, "out": str(config["out"])}


def _parse(arguments: Sequence[str]) -> tuple[list[str], Config]:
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
    names = words.pop("config")
    changes: Config = {}
    for key, given in words.items():
        stage, _, setting = key.removeprefix("stages.").rpartition(".")
        # Each command's parser gives the words their types. A bare flag is a switch.
        value = given if len(given) > 1 or setting == "ood" else given[0] if given else True
        changes = merge(changes, {"stages": {stage: {setting: value}}} if stage else {key: value})
    return names, changes
