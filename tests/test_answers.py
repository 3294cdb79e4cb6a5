import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracetune import Example
from tracetune.data.answers import (
    is_complete,
    is_correct,
    parse_answer,
    without_answer,
    worked_reply,
)

CHOICE = Example("Where?", "C", ("bank", "bank vault", "library", "mall"))
YES_NO = Example("Is it?", "no")
OPEN = Example("Which city?", "St. Louis")


@pytest.mark.parametrize(
    ("example", "reply", "expected"),
    [
        (CHOICE, "Books are there, so the answer is (C). ", "C"),
        (CHOICE, "The answer is **C**", "C"),
        (CHOICE, "library", "C"),
        (CHOICE, "**Answer:** c", "C"),
        (CHOICE, "The answer is a library.", "C"),
        (CHOICE, "The answer is A library", "C"),
        (CHOICE, "The answer is C because of the books", "C"),
        (CHOICE, "The answer is bank vault.", "B"),
        (CHOICE, "The answer is (E).", None),
        (CHOICE, "A bank is a place for money", None),
        (CHOICE, "So the answer is (A).\n\nQ: Why?\nA: So the answer is (B).", "A"),
        (CHOICE, "It depends.\nQ: Why?\nA: So the answer is (B).", None),
        (CHOICE, "Books are there. Thus, it is (C).", "C"),
        (CHOICE, "It could be (A) or (C).", None),
        (CHOICE, "", None),
        (YES_NO, "The answer is not obvious. So the answer is Yes.", "yes"),
        (YES_NO, "No, it is not.", "no"),
        (YES_NO, "No one knows", None),
        (OPEN, "So the answer is St. Louis. It is on a river.", "St. Louis"),
        (Example("How much?", "3.5"), "So the answer is 3.5.", "3.5"),
        (OPEN, "It is on a river.", None),
    ],
)
def test_parsing(example, reply, expected):
    answer = parse_answer(example, reply)
    assert (answer and answer.value) == expected


@pytest.mark.parametrize(
    ("gold", "said", "correct"),
    [("bees", "The Bees", True), ("5", "-5", False), ("35", "3.5", False), ("A", "B", False)],
)
def test_matching(gold, said, correct):
    assert is_correct(Example("?", gold), said) is correct


WORDS = [
    "So the answer is",
    " yes",
    " no",
    " (C)",
    " bank",
    " vault",
    ".",
    "\n",
    " St",
    "\nQ:",
    " x",
]


@given(st.sampled_from([CHOICE, YES_NO, OPEN]), *[st.lists(st.sampled_from(WORDS), max_size=6)] * 2)
def test_stopping_early_never_changes_the_answer(example, start, rest):
    start = "So the answer is" + "".join(start)
    if is_complete(example, start):
        assert parse_answer(example, start + "".join(rest)) == parse_answer(example, start)


@pytest.mark.parametrize("example", [CHOICE, YES_NO, OPEN])
def test_a_worked_reply_parses_to_its_answer(example):
    assert parse_answer(example, worked_reply(example)).value == example.answer


@pytest.mark.parametrize(
    "ending",
    [
        "",
        " So the answer is no.",
        "\nAnswer: (B)",
        " The answer is St. Louis.",
        " So the answer is 3.5",
    ],
)
def test_a_rationale_loses_its_closing_answer(ending):
    assert (
        without_answer(f"The answer is in the river. It is wet.{ending}")
        == "The answer is in the river. It is wet."
    )
