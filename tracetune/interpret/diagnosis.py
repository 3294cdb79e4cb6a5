"""Sorting a wrong answer into the paper's four kinds of error, or leaving it unclassified."""

import re
from typing import NamedTuple

from tracetune.assistant import Assistant, json_object
from tracetune.data.answers import spoken
from tracetune.data.example import Example
from tracetune.data.prompts import ask
from tracetune.interpret.objects import WORD, find_object, is_content_word, phrase, stem
from tracetune.interpret.positions import NEGATION

ERRORS = {
    "reference": "it recalls a wrong or irrelevant fact about the right subject",
    "logic": "its facts are right, but a step of the reasoning is missing or unsound",
    "conclusion": "its facts and reasoning are right, and only the answer is wrong",
    "concept": "it reasons about the wrong subject",
}
_FRAME_WORDS = 3
"""How many words a reply must share with a gold fact to be filling the same slot."""
_PRONOUN = re.compile(r"\b(?:it|its|he|his|she|her|they|their|this|these)\b", re.IGNORECASE)

_REQUEST = """A model answered this question wrongly.

{question}
Right answer:{answer}
Known facts: {facts}
The model's reasoning: {rationale}

Which kind of error is it?
{kinds}
- unclear: you cannot tell

Reply with JSON only, as {{"error": "..."}}. For a reference error add "wrong", the words in the \
reasoning that are wrong, and "right", the words that belong in their place."""


class Diagnosis(NamedTuple):
    error: str = "unclassified"
    labelled_by: str = "nothing"
    wrong: str = ""
    right: str = ""
    start: int = 0
    """Where the wrong object of a reference error starts in the rationale."""


def by_gold_facts(example: Example, rationale: str) -> Diagnosis | None:
    """Only where the wording leaves no doubt: a paraphrase of the facts gets no label."""
    if not (example.rationale or example.object) or not _content(rationale):
        return None
    if example.subject and not _content(example.subject) & _content(rationale):
        named = phrase(example.subject).search(example.question) and not _PRONOUN.search(rationale)
        return Diagnosis("concept", "gold facts") if named else None

    gold = find_object(example, example.rationale, example.answer)
    right = example.object or (gold.text if gold else "")
    if right and not phrase(right).search(rationale):
        frame = (
            example.rationale[: gold.start] if gold and gold.text.lower() == right.lower() else ""
        )
        slot = len(frame.split()) >= _FRAME_WORDS and phrase(frame.strip()).search(rationale)
        filler = slot and WORD.search(rationale, slot.end())
        if filler and is_content_word(filler[0]):
            return Diagnosis("reference", "gold facts", filler[0], right, filler.start())
        said = find_object(example, rationale, None)
        if said and said.rule == "fields":
            return Diagnosis("reference", "gold facts", said.text, right, said.start)
        return None

    steps = re.split(r"(?<=[.!?])\s+", example.rationale)
    stated = {_claim(sentence) for sentence in re.split(r"(?<=[.!?])\s+", rationale)}
    if example.rationale and _claim(steps[0]) in stated:
        complete = all(_claim(step) in stated for step in steps)
        return Diagnosis("conclusion" if complete else "logic", "gold facts")
    return None


def by_assistant(assistant: Assistant, example: Example, rationale: str) -> Diagnosis | None:
    def parse(reply: str) -> Diagnosis | None:
        verdict = json_object(reply)
        error, wrong, right = (str(verdict.get(key) or "") for key in ("error", "wrong", "right"))
        if error not in ERRORS:
            return Diagnosis() if error == "unclear" else None
        found = (
            phrase(wrong).search(rationale) if error == "reference" and wrong and right else None
        )
        place = (found[0], right, found.start()) if found else ("", "", 0)
        return Diagnosis(error, "assistant (model-labelled)", *place)

    request = _REQUEST.format(
        question=ask(example),
        answer=spoken(example, example.answer),
        facts=example.rationale or "none given",
        rationale=rationale,
        kinds="\n".join(f"- {name}: {meaning}" for name, meaning in ERRORS.items()),
    )
    return assistant.ask([{"role": "user", "content": request}], parse, attempts=2, max_tokens=100)


def _content(text: str) -> frozenset[str]:
    return frozenset(stem(word) for word in WORD.findall(text) if is_content_word(word))


def _claim(sentence: str) -> tuple[frozenset[str], bool]:
    return _content(sentence), bool(NEGATION.search(sentence))
