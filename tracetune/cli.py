"""The `tracetune` command, which dispatches to the scripts in analyze/, train/ and steer/."""

import gc
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tracetune import chain
from tracetune.commands import COMMANDS, parse_settings, script
from tracetune.config import copy_configs, shipped
from tracetune.errors import InputError, Preempted, UpToDate
from tracetune.progress import say
from tracetune.report.page import load_sections, show

_STATUS = {InputError: 2, FloatingPointError: 1, Preempted: 143}

# At the usual threshold, importing the libraries spends a second in searches for cycles.
gc.set_threshold(100_000)


def main(arguments: Sequence[str] | None = None) -> None:
    with _exit_status():
        _dispatch(sys.argv[1:] if arguments is None else list(arguments))


def launch(name: str) -> None:
    """Run the script with this module name on the process's flags: `python analyze/heads.py`."""
    with _exit_status():
        sys.modules[name].main(parse_settings(sys.modules[name], sys.argv[1:]))


@contextmanager
def _exit_status() -> Iterator[None]:
    try:
        yield
    except UpToDate as done:
        say(f"{done} already holds this run. Pass --overwrite to run it again.")
        show(load_sections(done.args[0]))
    except tuple(_STATUS) as error:
        say(f"tracetune: {error}")
        sys.exit(_STATUS[type(error)])
    except Exception as error:
        # safetensors reports a failed write in an error of its own.
        if not re.search("No space left|quota exceeded", str(error)):
            raise
        say(f"tracetune: the disk is full ({error}). Free some space, and run the same command.")
        sys.exit(1)
    except KeyboardInterrupt:
        say("Interrupted. Run the same command to go on.")
        sys.exit(130)


def _dispatch(arguments: Sequence[str]) -> None:
    command = " ".join(arguments[:2])
    if arguments and arguments[0] == "run":
        chain.main(arguments[1:])
    elif (
        arguments[:1] == ["configs"]
        and len(arguments) < 3
        and not command.endswith(("-h", "--help"))
    ):
        say(f"Wrote {copy_configs(Path(*arguments[1:] or ['configs']))}")
    elif not arguments or {"-h", "--help"}.intersection(arguments[:2]):
        print(_overview())
    else:
        script(command).main(parse_settings(script(command), arguments[2:]))


def _overview() -> str:
    about = {"run": chain.__doc__, "configs [FOLDER]": copy_configs.__doc__}
    about |= {command: script(command).__doc__ for command in COMMANDS}
    lines = [f"  {name:21}{str(text).splitlines()[0]}" for name, text in about.items()]
    configs = ", ".join(shipped())
    return "\n".join(["usage: tracetune COMMAND [--help]", "", *lines, "", f"configs: {configs}"])
