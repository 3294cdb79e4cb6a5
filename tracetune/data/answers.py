"""Writing the answer sentence, and reading the answer back from a model's reply."""

import re
from typing import NamedTuple

from tracetune.data.example import Example

_LEAD = re.compile(r"\banswer\**(?: is\b:?|:)", re.IGNORECASE)
_NEXT_QUESTION = re.compile(r"\n\s*(?:Q|Question):")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)")
_ARTICLE = r"(?:(?:a|an|the)\s+)?"


class Answer(NamedTuple):
    value: str
    lead: int
    """Where the words "answer is" end in the reply, or 0 in a reply without them."""


def spoken(example: Example, answer: str) -> str:
    """An answer as it follows "the answer is"."""
    return f" ({answer})" if example.choices else f" {answer}"


def worked_reply(example: Example) -> str:
    return f"{example.rationale} So the answer is{spoken(example, example.answer)}.".lstrip()


def without_answer(text: str) -> str:
    """A rationale up to the sentence in which it last says "the answer is", if that ends it."""
    leads = list(_LEAD.finditer(text))
    # A stop after a short word, as in "St. Louis", does not end the answer.
    if not leads or re.search(r"\w{3}[.!?]\s+\w", text[leads[-1].end() :]):
        return text.strip()
    stops = re.finditer(r"[.!?]\W?\s|\n", text[: leads[-1].start()])
    return text[: max((stop.end() for stop in stops), default=0)].strip()


def reasoning(reply: str, answer: Answer | None) -> str:
    """The part of a model's reply that leads up to its answer."""
    return without_answer(own_part(reply)[: answer.lead if answer and answer.lead else None])


def own_part(reply: str) -> str:
    """The reply up to where it invents the next question."""
    return _NEXT_QUESTION.split(reply, maxsplit=1)[0].strip()


def parse_answer(example: Example, reply: str) -> Answer | None:
    """The first answer that a reply states, or else one that it opens or closes with."""
    reply = own_part(reply)
    for lead in _LEAD.finditer(reply):
        if value := _opening_answer(example, reply[lead.end() :]):
            return Answer(value, lead.end())
    value = _opening_answer(example, reply, alone=True) or _closing_letter(example, reply)
    return Answer(value, 0) if value else None


def stated(example: Example, reply: str) -> str | None:
    answer = parse_answer(example, reply)
    return answer.value if answer else None


def is_right(example: Example, reply: str) -> bool:
    return is_correct(example, stated(example, reply))


def is_complete(example: Example, reply: str) -> bool:
    """Whether further text could not change the parsed answer."""
    if _NEXT_QUESTION.search(reply):
        return True
    # A full stop settles a letter or a yes, but not "3." or "St."
    settled = example.kind == "yes/no" or reply.endswith(").")
    if not (reply.endswith("\n") or (settled and reply.endswith("."))):
        return False
    answer = parse_answer(example, reply)
    return answer is not None and answer.lead > 0


def is_correct(example: Example, answer: str | None) -> bool:
    def plain(text: str) -> str:
        words = " ".join(text.casefold().split()).strip("""*"'.!""")
        return re.sub(f"^{_ARTICLE}", "", words)

    return answer is not None and plain(answer) == plain(example.answer)


def _closing_letter(example: Example, reply: str) -> str | None:
    """As in "Thus, it is (B).", if that is the only letter that the reply names."""
    named = set(re.findall(r"\(([A-Z])\)", reply))
    closing = re.search(r"\(([A-Z])\)\W*$", reply)
    return closing[1] if closing and len(named) == 1 and closing[1] in example.options else None


def _opening_answer(example: Example, text: str, alone: bool = False) -> str | None:
    line = re.sub(r"[*`\"]", "", text).strip().split("\n")[0]
    if example.kind == "open":
        # An answer such as "St. Louis" runs past as many full stops as it holds.
        stops = [stop.start() for stop in _SENTENCE_END.finditer(line)] + [len(line)]
        inner = len(_SENTENCE_END.findall(example.answer.rstrip(".!?")))
        value = line[: stops[min(inner, len(stops) - 1)]].strip()
        return value if value and (not alone or is_correct(example, value)) else None

    # With no "answer is" before it, an option has to stand by itself.
    end = r"\s*(?:[.,!:]|$)" if alone else r"(?![\w-])"
    if example.kind == "yes/no":
        match = re.match(rf"[(']?(yes|no){end}", line, re.IGNORECASE)
        return match[1].lower() if match else None

    letters = "".join(example.options)
    if match := re.match(rf"(?:option |choice )?\(?([{letters}])\)", line, re.IGNORECASE):
        return match[1].upper()
    for letter, choice in sorted(
        zip(letters, example.choices, strict=True), key=lambda c: -len(c[1])
    ):
        if re.match(_ARTICLE + re.escape(choice.rstrip(".")) + end, line, re.IGNORECASE):
            return letter
    # "A" and "I" are also words, and so is a lower-case "a".
    match = re.match(rf"(?i:option |choice )?(?![AI] \w)([{letters}]){end}", line) or re.match(
        rf"([{letters.lower()}])\.?$", line
    )
    return match[1].upper() if match else None
