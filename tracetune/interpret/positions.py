"""The key positions of a question and its rationale."""

import re

from tracetune.data.answers import parse_answer, reasoning
from tracetune.data.example import Example
from tracetune.interpret.objects import WORD, find_object, find_subject, is_content_word, phrase
from tracetune.model.tokens import Passage, Span

AUXILIARIES = "is|are|was|were|can|could|will|would|do|does|did|has|have|had|should|may|might|must"
NEGATION = re.compile(r"\b(?:cannot|not|never|\w+n['’]t)\b")
_ADVERB = re.compile(
    r"(?:(?<=[.!?;,] )|(?<=\n))(?:thus|therefore|hence|so|consequently|accordingly|as a result)\b",
    re.IGNORECASE,
)
_PREDICTED = ("object", "conclusion", "answer")
"""These are read at the token that predicts them, and the others at their own last token."""


def key_spans(example: Example, passage: Passage) -> dict[str, Span]:
    """The characters of each key position that the passage has. The user's marks come first."""
    text, start = passage.text, passage.reply
    parsed = parse_answer(example, text[start:])
    rationale = reasoning(text[start:], parsed)
    question_end = passage.question + len(example.text)
    spans = {"question_end": (question_end - 1, question_end)}

    subject = find_subject(example, rationale)
    if subject and (named := phrase(subject).search(text, passage.question, question_end)):
        spans["subject"] = named.span()
    if mention := find_object(example, rationale, parsed and parsed.value):
        spans["object"] = (start + mention.start, start + mention.start + len(mention.text))
    if adverbs := list(_ADVERB.finditer(text, start, start + len(rationale))):
        spans["adverb"] = adverbs[-1].span()
        within = (adverbs[-1].end(), start + len(rationale))
        if conclusion := _conclusion(example, parsed and parsed.value, text, within):
            spans["conclusion"] = conclusion.span()
    if parsed:
        at = start + parsed.lead
        if answer := phrase(parsed.value).search(text, at) or WORD.search(text, at):
            spans["answer"] = answer.span()

    for name, marked in example.spans:
        in_question = name in ("control", "question_end")
        if found := phrase(marked).search(text, passage.question if in_question else start):
            spans[name] = found.span()
    return spans


def key_positions(example: Example, passage: Passage) -> dict[str, int]:
    """The token at which each key position is read."""
    tokens = {name: passage.tokens_in(span) for name, span in key_spans(example, passage).items()}
    positions = {name: at[0] - 1 if name in _PREDICTED else at[-1] for name, at in tokens.items()}
    if "subject" in tokens:
        positions.setdefault("control", tokens["subject"][0] - 1)
    return positions


def token_kinds(example: Example, passage: Passage) -> list[str]:
    """What part each token plays. Every mention of the subject counts as the subject."""
    spans, asked = key_spans(example, passage), passage.asked
    parts = [
        ("question", (passage.question, asked)),
        ("question_end", (asked, passage.reply)),
        ("choices", (passage.question + len(example.text), asked)),
    ]
    if "subject" in spans:
        mentions = phrase(passage.text[slice(*spans["subject"])]).finditer(passage.text)
        parts += [("subject", mention.span()) for mention in mentions]
    kinds = ["rationale"] * len(passage.tokens)
    for name, (start, stop) in [*parts, *spans.items()]:
        for index in passage.tokens_in((start, stop)) if start < stop else ():
            # The space that ends a plain prompt belongs to the reply's first token.
            if name != "question_end" or passage.offsets[index][1] <= passage.reply:
                kinds[index] = name
    return kinds


def _conclusion(
    example: Example, answer: str | None, text: str, within: Span
) -> re.Match[str] | None:
    """The word that affirms or denies, or the option that is chosen, or else the last new thing."""
    if example.kind == "yes/no":
        affirmation = re.compile(rf"\b(?:{AUXILIARIES})\b")
        return NEGATION.search(text, *within) or affirmation.search(text, *within)
    chosen = (
        example.choices[example.options.index(answer)] if example.choices and answer else answer
    )
    words = [word for word in WORD.finditer(text, *within) if is_content_word(word[0])]
    named = phrase(chosen.rstrip(".")).search(text, *within) if chosen else None
    return named or (words[-1] if words else None)
