"""The JSON files that tracetune writes and reads back. Each states its format's version."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracetune.data.files import read_json
from tracetune.errors import InputError

FORMAT = 1


def write_stored(path: Path, content: dict[str, Any]) -> None:
    """Write atomically, with a line for each key."""
    lines = (
        f"  {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}"
        for key, value in {"format": FORMAT, **content}.items()
    )
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    draft.replace(path)


@contextmanager
def read_stored(path: Path, writer: str) -> Iterator[dict[str, Any]]:
    """Open what the command `writer` wrote. A missing or misshapen key becomes an InputError."""
    content = read_json(path)
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} has format {version}, from a later release. Upgrade tracetune.")
    remedy = f"Give a file that `tracetune {writer}` wrote."
    if version != FORMAT:
        raise InputError(f'{path} does not state "format": {FORMAT}. {remedy}')
    try:
        yield content
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is malformed ({error!r}). {remedy}") from error
