"""A run's folder. Results gather in `unfinished/`, and move up only when all are there."""

import hashlib
import json
import shutil
from dataclasses import asdict, fields
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from tracetune.data.benchmarks import companions
from tracetune.errors import InputError, UpToDate
from tracetune.report.tracking import sweep_trial
from tracetune.settings import INCIDENTAL, PATH, RunSettings
from tracetune.stored import read_stored, write_stored

MANIFEST = "run.json"
_LARGE = 2**26
"""A larger input is known by its size and time, not by its content."""


class RunFolder:
    def __init__(self, command: str, settings: RunSettings) -> None:
        self.command, self.settings = command, settings
        self.out = Path(settings.out or f"runs/{command.split()[-1]}", sweep_trial())
        self.draft = self.out / "unfinished"
        self.checkpoints = self.draft / "checkpoints"

    def claim(self, supersede: bool) -> None:
        """Make ready to write, keeping the draft of an interrupted run of the same inputs.

        Another run's results are refused, or with `supersede` set aside once the new ones are done.
        """
        inputs, overwrite = self._inputs(asdict(self.settings)), self.settings.overwrite
        finished, started = self._known(self.out), self._known(self.draft)
        if finished and not overwrite:
            complete = all((self.out / name).exists() for name in finished["files"])
            if finished["inputs"] == inputs and complete:
                raise UpToDate(self.out)
            if finished["inputs"] != inputs and not supersede:
                raise self._occupied("a finished run", finished, inputs)
        resumable = any(self.checkpoints.glob("step-*"))
        if started and started["inputs"] == inputs:
            return
        if started and resumable and not overwrite:
            if not supersede:
                raise self._occupied("the checkpoints of an unfinished run", started, inputs)
            self._set_aside([self.draft])
        elif started:
            shutil.rmtree(self.draft)
        self.draft.mkdir(exist_ok=True)
        write_stored(self.draft / MANIFEST, {"command": self.command, "inputs": inputs})

    def publish(self, about: dict[str, Any]) -> None:
        """The manifest goes first and comes back last, so it never describes a mixture."""
        made = [path for path in self.draft.iterdir() if path.name not in (MANIFEST, "checkpoints")]
        earlier = _manifest(self.out)
        old = [self.out / name for name in [MANIFEST, *earlier["files"]]] if earlier else []
        if self.settings.overwrite:
            for path in filter(Path.exists, old):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._set_aside([*old, *(self.out / path.name for path in made)])
        for path in made:
            path.rename(self.out / path.name)
        manifest = {
            **_manifest(self.draft),
            "version": version("tracetune"),
            "settings": asdict(self.settings),
            "files": sorted(path.name for path in made),
            **about,
        }
        write_stored(self.out / MANIFEST, manifest)
        shutil.rmtree(self.draft)

    def _set_aside(self, paths: list[Path]) -> None:
        folders = (self.out / "superseded" / str(number) for number in count(1))
        folder = next(folder for folder in folders if not folder.exists())
        for path in paths:
            if path.exists():
                folder.mkdir(parents=True, exist_ok=True)
                path.rename(folder / path.name)

    def _known(self, folder: Path) -> dict[str, Any]:
        """Its manifest. A setting that was added since it was written counts at its default."""
        manifest = _manifest(folder)
        if manifest and manifest["command"] == self.command:
            known = manifest["inputs"]
            new = {f.name: f.default for f in fields(self.settings) if f.name not in known}
            manifest["inputs"] = self._inputs(new) | known
        return manifest

    def _inputs(self, values: dict[str, Any]) -> dict[str, Any]:
        incidental = self.settings.marked(INCIDENTAL)
        paths = {k: values[k] for k in self.settings.marked(PATH) if k in values}
        inputs = {k: v for k, v in values.items() if k not in incidental}
        for name, value in paths.items():
            names = filter(None, [value] if isinstance(value, str) else value or [])
            inputs[name] = [_fingerprint(Path(n)) if Path(n).exists() else n for n in names]
        return json.loads(json.dumps({"command": self.command, **inputs}))

    def _occupied(self, by: str, manifest: dict[str, Any], inputs: dict[str, Any]) -> InputError:
        changed = [name for name, value in inputs.items() if manifest["inputs"].get(name) != value]
        return InputError(
            f"{self.out} holds {by} of `{manifest['command']}` with another "
            f"{'command' if 'command' in changed else ', '.join(changed)}. "
            "Choose another --out, or pass --overwrite to replace it."
        )


def _manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        return {}
    with read_stored(folder / MANIFEST, "run") as manifest:
        return manifest


def _fingerprint(path: Path) -> str:
    """Of a file and the label files beside it, or of the files directly in a folder."""
    if path.is_dir():
        members = sorted(p for p in path.iterdir() if p.is_file() and not p.name.startswith("."))
    else:
        members = [path, *filter(Path.exists, companions(path))]
    digest = hashlib.sha256()
    for member in members:
        stat = member.stat()
        large = stat.st_size > _LARGE
        digest.update(member.name.encode())
        digest.update(
            f"{stat.st_size} {stat.st_mtime_ns}".encode() if large else member.read_bytes()
        )
    return digest.hexdigest()[:16]
