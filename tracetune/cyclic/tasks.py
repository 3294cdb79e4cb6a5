"""The tasks: an input and an offset, whose sum names the answer."""

import random
from dataclasses import dataclass
from pathlib import Path
from string import Formatter

from tracetune.config import load_config
from tracetune.data.example import Example
from tracetune.errors import InputError

NAMES = ("months", "weekdays", "hours", "addition")

_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen \
fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SHOTS, _TEST_SHARE = 4, 0.2


@dataclass(frozen=True)
class Task:
    name: str
    question: str
    """With {input} and {offset}, and {s} for a plural's ending."""
    items: tuple[str, ...]
    offsets: int
    """They run from 1 to this."""
    first: int = 1
    """The first item's number."""
    cyclic: bool = True
    suffix: str = ""
    """What follows each answer."""

    @property
    def period(self) -> int:
        return len(self.items)

    @property
    def inputs(self) -> range:
        return range(self.first, self.first + len(self.items))

    @property
    def answers(self) -> range:
        return self.inputs if self.cyclic else range(self.inputs.stop + self.offsets)

    def pairs(self) -> list[tuple[int, int]]:
        return [(x, offset) for x in self.inputs for offset in range(1, self.offsets + 1)]

    def wrap(self, total: int) -> int:
        """The number of the answer to a sum."""
        return (total - self.first) % self.period + self.first if self.cyclic else total

    def answer(self, total: int) -> str:
        return (
            self.items[self.wrap(total) - self.first] + self.suffix if self.cyclic else str(total)
        )

    def ask(self, x: int, offset: int, words: bool = False) -> tuple[str, dict[str, int]]:
        """The question, and where its input and its offset end."""
        values = {
            "input": self.items[x - self.first],
            "offset": in_words(offset) if words and self.cyclic else str(offset),
            "s": "" if offset == 1 else "s",
        }
        text, ends = "", {}
        for literal, field, *_ in Formatter().parse(self.question):
            text += literal + values.get(field or "", "")
            ends[field or ""] = len(text)
        return text, {name: ends[name] for name in ("input", "offset")}

    def split(self, share: float) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """The pairs to teach, and a share held out, always the same."""
        random.Random(self.name).shuffle(pairs := self.pairs())
        held = round(share * len(pairs))
        return pairs[held:], pairs[:held]

    def examples(self, split: str) -> list[Example]:
        """As a question set, whose `test` pairs are not among the `train` ones or the `shots`."""
        taught, tested = self.split(_TEST_SHARE)
        pairs = {"shots": taught[:_SHOTS], "train": taught[_SHOTS:], "test": tested}[split]
        return [self._example(*pair) for pair in pairs]

    def _example(self, x: int, offset: int) -> Example:
        item, total = self.items[x - self.first], x + offset
        reason = f"{x} + {offset} = {total}."
        if self.cyclic:
            reason = f"{item} is number {x}, and {reason} Number {total} is {self.answer(total)}."
        question = self.ask(x, offset)[0]
        return Example(question, self.answer(total), (), "", reason, item, self.answer(total))


def load_task(name: str, largest: int = 100) -> Task:
    """By name, or a cycle from a YAML file. `largest` is addition's largest operand."""
    after = "Answer in one word. What {0} is {{offset}} {0}{{s}} after {{input}}?"
    clock = "It is {input}:00 on a 24-hour clock. What time is it {offset} hour{s} later?"
    hours, numbers = (f"{h:02}" for h in range(24)), map(str, range(1, largest + 1))
    known = [
        Task("months", after.format("month"), tuple(_MONTHS.split()), 24),
        Task("weekdays", after.format("day"), tuple(_DAYS.split()), 14),
        Task("hours", clock, tuple(hours), 48, first=0, suffix=":00"),
        Task("addition", "{input}+{offset}=", tuple(numbers), largest, cyclic=False),
    ]
    return next((task for task in known if task.name == name.lower()), None) or _own(name)


def _own(name: str) -> Task:
    if not Path(name).is_file():
        raise InputError(f"There is no task '{name}'. Give a file, or one of: {', '.join(NAMES)}.")
    config = load_config(name)
    try:
        question, items = config.pop("question"), config.pop("items")
        task = Task(
            Path(name).stem, question, tuple(items), **{"offsets": 2 * len(items), **config}
        )
        fields = {field for _, field, *_ in Formatter().parse(question)} - {None, "s"}
        named = isinstance(items, list) and all(isinstance(item, str) and item for item in items)
        if fields != {"input", "offset"} or not named or not 2 < len(set(items)) == len(items):
            raise ValueError("its question or items are not as they should be")
        if not task.pairs() or not task.cyclic:
            raise ValueError("it has no offsets, or is no cycle")
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} is not a cycle ({error}). Give it a `question` with {{input}} and {{offset}}, "
            "and a list of three or more different `items`, in quotes if they look like numbers."
        ) from error
    return task


def in_words(number: int) -> str:
    units, (tens, rest) = _UNITS.split(), divmod(number, 10)
    if number >= 100:
        raise InputError("Offsets are written out up to ninety-nine. Use --offsets digits.")
    if number < len(units):
        return units[number]
    return _TENS.split()[tens - 2] + (f"-{units[rest]}" if rest else "")
