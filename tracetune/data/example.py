"""The two kinds of input: questions, and pairs of prompts."""

import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Literal, get_args

from tracetune.settings import Position

POSITIONS: tuple[str, ...] = get_args(Position)

Kind = Literal["yes/no", "choice", "open"]


@dataclass(frozen=True)
class Example:
    question: str
    answer: str
    """`yes` or `no`, the letter of the right choice, or free text."""
    choices: tuple[str, ...] = ()
    context: str = ""
    """What the question is about, shown before it."""
    rationale: str = ""
    """The reasoning to train on, without the closing answer sentence."""
    subject: str = ""
    object: str = ""
    """The fact about the subject that the question needs."""
    candidates: tuple[str, ...] = ()
    """Other things that a model might recall in its place."""
    spans: tuple[tuple[str, str], ...] = ()
    """Key positions that the user has marked: each one's name, and the text at it."""

    @property
    def kind(self) -> Kind:
        return "choice" if self.choices else "yes/no" if self.answer in ("yes", "no") else "open"

    @property
    def text(self) -> str:
        return f"{self.context} {self.question}".strip()

    @property
    def options(self) -> tuple[str, ...]:
        """Every answer that can be given. An open question lists none."""
        if self.kind == "yes/no":
            return "yes", "no"
        return tuple(ascii_uppercase[: len(self.choices)])

    @property
    def key(self) -> str:
        """The same for two spellings of one question."""
        return "|".join([fold(self.text), *sorted(map(fold, self.choices))])


@dataclass(frozen=True)
class Pair:
    prompt: str
    counterfactual: str
    target: str = ""
    """By default, the model's top token after the prompt."""
    foil: str = ""
    """By default, the counterfactual's top token other than the target."""


@dataclass(frozen=True)
class Questions:
    """One split of a question set, with the worked examples that go before each question."""

    name: str
    examples: tuple[Example, ...]
    shots: tuple[Example, ...] = ()
    split: str = "test"
    notes: tuple[str, ...] = ()
    """What was left out, and why."""


def fold(text: str) -> str:
    """Drop case, spacing and sentence punctuation, but not the signs that tell sums apart."""
    return re.sub(r"""[\s,;:?!'’"]|\.(?!\d)""", "", text.casefold())
