"""Reading a table of rows from a JSONL, JSON, CSV, TSV or Parquet file."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracetune.errors import InputError

type Row = dict[str, Any]

_KNOWN_COLUMNS = {"question", "answer", "prompt", "counterfactual", "sentence", "context"}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, 1)


def read_rows(path: Path) -> dict[str, Row]:
    """The rows that are not empty, by where each is in the file. Column names are lower case."""
    readers = {".jsonl": _jsonl, ".json": _json, ".csv": _csv, ".tsv": _csv, ".parquet": _parquet}
    if path.suffix.lower() not in readers:
        raise InputError(f"Cannot read {path}: its name must end in {', '.join(readers)}.")
    rows = {}
    for place, row in readers[path.suffix.lower()](path):
        if not isinstance(row, dict):
            raise InputError(f"{path}, {place}: expected an object that names its columns.")
        if any(value is not None and str(value).strip() for value in row.values()):
            rows[f"{path}, {place}"] = {_column(name): value for name, value in row.items()}
    if not rows:
        raise InputError(f"{path} has no rows. Give a file of questions or pairs.")
    return rows


def _column(name: str) -> str:
    return name.strip().lower()


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"{path}, line {line} is not valid JSON ({error.msg}). Mend it, or save the file again."
        ) from error


def _jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"line {number}", _parse(line, path, number)


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    # `datasets` and pandas both write JSON Lines to files named .json.
    if not text.lstrip().startswith("["):
        yield from _jsonl(path)
        return
    for number, row in enumerate(_parse(text, path, 1), 1):
        yield f"row {number}", row


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Save it again.") from error
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row


def _csv(path: Path) -> Iterator[tuple[str, Any]]:
    lines = io.StringIO(read_text(path)).readlines()
    if not "".join(lines).strip():
        return
    start, separator, header = _header(lines, path)
    # A space at the start of a cell is the user's, unless the header has one after each separator.
    spaced = lines[start].count(f"{separator} ") == lines[start].count(separator)
    reader = csv.reader(
        lines[start + 1 :], delimiter=separator, skipinitialspace=spaced, strict=True
    )
    try:
        for cells in reader:
            place = f"line {start + 1 + reader.line_num}"
            if "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{path}, {place} has {len(cells)} cells under {len(header)} column names. "
                    f"Put quotes around text that contains {separator!r}."
                )
            yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        line = start + 1 + reader.line_num
        raise InputError(f"{path}, line {line}: {error}. Check its quotes.") from error


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The first line that names two known columns, under any usual separator. Titles precede it."""
    for number, line in enumerate(lines[:20]):
        for separator in ",;\t|":
            names = [_column(name) for name in next(csv.reader([line], delimiter=separator), [])]
            if len(_KNOWN_COLUMNS.intersection(names)) >= 2:
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{path} has two columns named '{twice[0]}'. Rename one.")
                return number, separator, names
    raise InputError(
        f"{path} has no header line. Name the columns `question` and `answer`, "
        "or `prompt` and `counterfactual`."
    )
