"""Question sets generated from the tables of plain facts in `tables/`, which are model-written.

Each question needs one of several facts about its subject, and a subject is in one split only.
"""

import csv
import random
from importlib.resources import files
from typing import NamedTuple

from tracetune.data.example import Example


class Relation(NamedTuple):
    """Templates in which {s} is the subject and {v} a value of the relation's column."""

    fact: str
    question: str
    conclusion: str = ""
    """Of a yes/no question, with {n} where "not" goes. The others list choices."""


TOPICS = {
    "countries": {
        "capital": Relation(
            "The capital of {s} is {v}.",
            "Would an ambassador to {s} be posted to {v}?",
            "an ambassador would{n} be posted to {v}",
        ),
        "continent": Relation(
            "{s} lies in {v}.",
            "Would an atlas of {v} have a page on {s}?",
            "the atlas would{n} have a page on it",
        ),
        "language": Relation(
            "The main language of {s} is {v}.",
            "Is {v} the best phrase book to pack for {s}?",
            "{v} is{n} the best phrase book",
        ),
        "currency": Relation(
            "The currency of {s} is the {v}.",
            "Would a shop in {s} set its prices by the {v}?",
            "a shop would{n} set its prices by the {v}",
        ),
    },
    "animals": {
        "group": Relation("The {s} is a {v}.", "Under which heading would a zoo list the {s}?"),
        "covering": Relation(
            "The {s} is covered in {v}.", "What would you feel if you stroked the {s}?"
        ),
        "food": Relation("The {s} mostly eats {v}.", "What should a keeper put out for the {s}?"),
    },
    "elements": {
        "symbol": Relation(
            "The symbol for {s} is {v}.",
            "Would a chemist label a jar of {s} with {v}?",
            "a chemist would{n} label it with {v}",
        ),
        "state": Relation(
            "At room temperature {s} is a {v}.",
            "Would {s} reach a lab as a {v}?",
            "it would{n} reach a lab as a {v}",
        ),
        "kind": Relation(
            "The element {s} is a {v}.",
            "Would a periodic table colour {s} as a {v}?",
            "it would{n} be coloured as a {v}",
        ),
    },
}
_SHOTS = 4
"""The first rows of a table give a worked example each."""


def examples(topic: str, split: str) -> list[Example]:
    """The `shots`, `train` or `test` questions of a topic, in a fixed shuffled order."""
    text = files("tracetune.data").joinpath(f"tables/{topic}.csv").read_text("utf-8")
    table = list(csv.DictReader(text.splitlines()))
    relations, draw = TOPICS[topic], random.Random(f"{topic} {split}")

    def make(row: dict[str, str], column: str, true: bool) -> Example:
        relation, subject, value = relations[column], row["subject"], row[column]
        wrong = sorted({other[column] for other in table} - {value})
        offered = value if true else draw.choice(wrong)
        rationale, choices = relation.fact.format(s=subject, v=value), []
        if relation.conclusion:
            answer, rivals = ("yes", []) if true else ("no", [offered])
            rationale += (
                f" Thus, {relation.conclusion.format(v=offered, n='' if true else ' not')}."
            )
        else:
            rivals = draw.sample(wrong, 2)
            choices = draw.sample([value, *rivals], 3)
            answer = "ABC"[choices.index(value)]
        return Example(
            relation.question.format(s=subject, v=offered),
            answer,
            tuple(choices),
            rationale=rationale,
            subject=subject,
            object=value,
            candidates=(*rivals, *(row[other] for other in relations if other != column)),
        )

    if split == "shots":
        columns = list(relations)
        return [make(table[i], columns[i % len(columns)], i in (0, 3)) for i in range(_SHOTS)]
    # Countries are for training on; the other two serve mostly as out-of-domain tests.
    test_share = 1 if topic == "countries" else 3
    rows = [r for i, r in enumerate(table[_SHOTS:]) if (i % 4 < test_share) == (split == "test")]
    made = [
        make(row, column, true)
        for row in rows
        for column, relation in relations.items()
        for true in ((True, False) if relation.conclusion else (True,))
    ]
    return draw.sample(made, len(made))
