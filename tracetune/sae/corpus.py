"""Text from files, question sets or the Hub, as shuffled sequences of tokens."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from jaxtyping import Int

from tracetune.data.answers import worked_reply
from tracetune.data.loading import NAMED_SETS, load_questions
from tracetune.data.prompts import ask
from tracetune.errors import InputError
from tracetune.model.model import Model

_BLOCK = 2**20
"""Tokens whose sequences are shuffled together."""
_LINES = 512
_TABLES = {".jsonl": "json", ".json": "json", ".parquet": "parquet", ".csv": "csv"}


def check_sources(sources: Sequence[str]) -> None:
    if not sources:
        raise InputError("There is no text. Give --data a file, a folder or a Hub data set.")
    for source in sources:
        if not (Path(source).exists() or source.lower() in NAMED_SETS or _is_on_hub(source)):
            raise InputError(
                f"'{source}' is not a file, a folder, a question set, or a Hub id as OWNER/NAME. "
                "Check its spelling."
            )


def read_lines(sources: Sequence[str]) -> Iterator[str]:
    check_sources(sources)
    return (line for source in sources for line in _lines(source) if line.strip())


def sequences(
    model: Model, lines: Iterator[str], length: int, seed: int = 0, rest: bool = False
) -> Iterator[Int[np.ndarray, " 1+token"]]:
    """One pass over the text. Each sequence follows BOS, whose activations are never to be read.

    With `rest`, the tokens that are left over come last, as a shorter sequence.
    """
    tokenizer, draw = model.tokenizer, np.random.default_rng(seed)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    tokens: list[int] = []
    while True:
        batch = [line.rstrip("\r\n") + "\n" for line in islice(lines, _LINES)]
        for ids in (
            tokenizer(batch, add_special_tokens=False, verbose=False).input_ids if batch else ()
        ):
            tokens += ids
        if len(tokens) >= _BLOCK or not batch:
            whole = len(tokens) // length * length
            block, tokens = np.array(tokens[:whole], int).reshape(-1, length), tokens[whole:]
            yield from draw.permutation(np.insert(block, 0, start, axis=1))
        if not batch:
            if rest and tokens:
                yield np.array([start, *tokens])
            return


def _is_on_hub(source: str) -> bool:
    known = Path(source).suffix.lower() in (".txt", *_TABLES)
    return not known and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source))


def _lines(source: str) -> Iterator[str]:
    path = Path(source)
    if path.is_dir():
        for member in sorted(path.iterdir()):
            if not member.name.startswith("."):
                yield from _lines(str(member))
    elif path.is_file() and path.suffix.lower() in _TABLES:
        yield from _column(source, _TABLES[path.suffix.lower()], data_files=source)
    elif path.is_file():
        try:
            with path.open(encoding="utf-8-sig") as file:
                yield from file
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    elif source.lower() in NAMED_SETS:
        # Without the chat template, whose special tokens would fill much of each sequence.
        for example in load_questions(source, "train").examples:
            yield f"{ask(example)}\n{worked_reply(example)}"
    else:
        yield from _column(source, *source.split(":"))


def _column(source: str, *name: str, **options: str) -> Iterator[str]:
    from datasets import load_dataset

    try:
        for row in load_dataset(*name, **options, split="train", streaming=True):
            texts = [value for column, value in row.items() if column.strip().lower() == "text"]
            if not texts:
                raise ValueError(f"its columns are {', '.join(row)}")
            yield str(texts[0] or "")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read text from {source}: {error}. Give a text file, or a file or Hub data set "
            "that has a `text` column."
        ) from error
