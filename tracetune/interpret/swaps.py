"""Counterfactuals for any token of a passage: small changes to the text before it."""

import re
from collections.abc import Iterator
from itertools import chain

from tracetune.assistant import Assistant, json_object
from tracetune.interpret.objects import WORD, is_content_word, phrase
from tracetune.interpret.positions import AUXILIARIES, NEGATION

NAMES = ("Alice", "Brazil", "Peter", "Japan", "Helen", "Egypt")
NOUNS = ("stone", "music", "water", "tiger", "paper", "winter")

_REQUEST = """A language model continues the text below with the word {word!r}. Change as few \
words of it as you can, keeping its form and its last word, so that another word would follow. \
Reply with JSON only, as {{"text": "..."}}.

{text}"""


def swaps(text: str, reply: int, word: str, subject: str, template: str = "") -> Iterator[str]:
    """Variants of `text` that may not lead to `word`, the likeliest first.

    The reply starts at the character `reply`. Each variant changes one thing wherever it occurs,
    and never a word of the `template`.
    """
    fixed = {"Choices", *WORD.findall(template)}
    said = [found for found in WORD.findall(text) if is_content_word(found) and found not in fixed]
    words = [found for found in reversed(said) if len(found) > 1 or found.isdigit()]
    things = dict.fromkeys(filter(None, [word if word in words else "", subject, *words]))
    replaced = (_replaced(text, thing, turn) for turn, thing in enumerate(things))
    first = [*_reordered(text, reply - len(template), word), next(replaced, text)]
    return (variant for variant in chain(first, _flipped(text, reply), replaced) if variant != text)


def ask_for_swap(assistant: Assistant, text: str, word: str) -> str | None:
    def parse(reply: str) -> str | None:
        changed = json_object(reply).get("text")
        return changed if isinstance(changed, str) and changed.strip() and changed != text else None

    request = [{"role": "user", "content": _REQUEST.format(word=word, text=text)}]
    return assistant.ask(request, parse, attempts=2, max_tokens=len(text))


def _reordered(text: str, asked: int, letter: str) -> list[str]:
    """If the word is an option's letter: the text with that option in each of two others' places.

    The choices end at the character `asked`.
    """
    question, heading, listed = text[:asked].rpartition("\nChoices:")
    parts = re.split(r"( \([A-Z]\) )", listed)
    if not heading or f" ({letter}) " not in parts[1::2] or len(text) <= asked:
        return []
    own, variants = parts.index(f" ({letter}) ") + 1, []
    for other in [at for at in range(2, len(parts), 2) if at != own][:2]:
        moved = list(parts)
        moved[own], moved[other] = parts[other], parts[own]
        variants.append(question + heading + "".join(moved) + text[asked:])
    return variants


def _replaced(text: str, thing: str, turn: int) -> str:
    if thing.isdigit():
        return phrase(thing).sub(str(int(thing) + 3), text)
    pool = NAMES if thing[0].isupper() else NOUNS
    unused = [word for word in pool if not phrase(word).search(text)] or list(pool)
    return phrase(thing).sub(unused[turn % len(unused)], text)


def _flipped(text: str, reply: int) -> Iterator[str]:
    """The reply with its last denial removed, or else its last statement denied."""
    if denials := list(NEGATION.finditer(text, reply)):
        last = denials[-1]
        plain = {"cannot": " can", "can't": " can", "won't": " will", "not": "", "never": " always"}
        affirmed = plain.get(last[0].replace("’", "'"), f" {last[0][:-3]}")
        yield text[: last.start()].rstrip(" ") + affirmed + text[last.end() :]
        return
    verbs = re.compile(rf"(?<!answer )\b(?:{AUXILIARIES})\b(?= )").finditer(text, reply)
    for verb in list(verbs)[-1:]:
        yield f"{text[: verb.end()]} not{text[verb.end() :]}"
