"""Examples and pairs as the rows of a user's own file."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from tracetune.data.answers import spoken, without_answer
from tracetune.data.example import POSITIONS, Example, Pair
from tracetune.data.files import Row
from tracetune.errors import InputError

_YES_NO = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}


def own_example(row: Row) -> Example:
    row = {
        k: v.replace("\N{NO-BREAK SPACE}", " ") if isinstance(v, str) else v for k, v in row.items()
    }
    question, answer = _required(row, "question").strip(), _required(row, "answer").strip()
    choices = _items(row.get("choices"))
    if choices and not (2 <= len(choices) <= len(ascii_uppercase) and all(choices)):
        raise InputError(
            f"the choices are {list(choices)}. Give 2 to 26 that are not empty, "
            "as a JSON list or separated by |."
        )
    example = Example(
        question,
        _letter(answer, choices) if choices else _YES_NO.get(answer.lower().rstrip("."), answer),
        choices,
        context=_text(row.get("context")).strip(),
        rationale=without_answer(_text(row.get("rationale"))),
        subject=_text(row.get("subject")).strip(),
        object=_text(row.get("object")).strip(),
        candidates=tuple(filter(None, _items(row.get("candidates")))),
    )
    return with_spans(example, _items(row.get("spans")))


def with_spans(example: Example, marks: Sequence[str]) -> Example:
    """Mark key positions, each as `name=text`."""
    spans = dict(example.spans)
    for mark in marks:
        name, _, text = (part.strip() for part in mark.partition("="))
        if name not in POSITIONS or not text:
            raise InputError(
                f"cannot read the span '{mark}'. Write name=text, naming one of {POSITIONS}."
            )
        spans[name] = text
    subject, recalled = spans.pop("subject", example.subject), spans.pop("object", example.object)
    return replace(example, subject=subject, object=recalled, spans=tuple(spans.items()))


def save_questions(examples: Sequence[Example], path: str | Path) -> None:
    """As JSON Lines, in the form that `own_example` reads."""
    rows = (
        {**asdict(e), "answer": spoken(e, e.answer).strip(), "spans": list(map("=".join, e.spans))}
        for e in examples
    )
    lines = (json.dumps({k: v for k, v in row.items() if v}, ensure_ascii=False) for row in rows)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def own_pair(row: Row) -> Pair:
    return Pair(
        _required(row, "prompt"),
        _required(row, "counterfactual"),
        _text(row.get("target")),
        _text(row.get("foil")),
    )


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"found {value} where text belongs. Give one value.")
    if isinstance(value, float):  # how pandas stores whole numbers beside missing ones
        return "" if value != value else str(value).removesuffix(".0")
    return "" if value is None else str(value)


def _required(row: Row, column: str) -> str:
    if not (text := _text(row.get(column))).strip():
        raise InputError(f"it has no `{column}`. Fill that in. Its columns are: {', '.join(row)}.")
    return text


def _items(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list):
        text = _text(value).strip()
        try:
            value = ast.literal_eval(text) if text.startswith("[") else None
        except (SyntaxError, ValueError) as error:
            raise InputError(f"cannot read the list {text}. Write it as JSON.") from error
        if not isinstance(value, list):
            value = text.split("|") if text else []
    return tuple(_text(item).strip() for item in value)


def _letter(answer: str, choices: tuple[str, ...]) -> str:
    letters = ascii_uppercase[: len(choices)]
    by_text = [
        letter
        for same in (str, lambda text: text.casefold().rstrip("."))
        for letter, choice in zip(letters, choices, strict=True)
        if same(choice) == same(answer)
    ]
    named = re.fullmatch(rf"\(?([{letters}])[).]?", answer, re.IGNORECASE)
    if named and by_text and named[1].upper() != by_text[0]:
        raise InputError(
            f"the answer '{answer}' is both a letter and the text of choice {by_text[0]}. "
            f"Write ({named[1].upper()}) or ({by_text[0]})."
        )
    if named or by_text:
        return named[1].upper() if named else by_text[0]
    problem = "could count from 0 or from 1" if answer.isdigit() else "is not among the choices"
    raise InputError(
        f"the answer '{answer}' {problem}. Give the choice's text, or its letter from A to "
        f"{letters[-1]}."
    )
