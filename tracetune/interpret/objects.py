"""Finding the object in a rationale: the word at which the model recalls a fact."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from tracetune.data.example import Example

WORD = re.compile(r"[^\W_]+(?:['’-][^\W_]+)*")
_FUNCTION_WORDS = frozenset(
    """a about above actually after again against all almost also although always am among an and
    another answer any are aren't around as at be because been before being below between both but
    by called can can't cannot commonly considered could couldn't did didn't do does doesn't don't
    down during each either even ever every few for from generally had has have he hence her here
    him his how however i if in indeed into is isn't it it's its just kind known least less like
    likely located made mainly many may me might more most mostly much must my neither never no
    nor not now of off often on once one only or other our out over own per primarily quite rather
    really same shall she should since so some sort still such than that the their them then there
    therefore these they this those though through thus to too type typically under until up upon
    us used usually very was wasn't we well were what when where whether which while who whom whose
    why will with within without won't would wouldn't yes yet you your""".split()  # noqa: SIM905
)


class Mention(NamedTuple):
    start: int
    text: str
    candidates: tuple[str, ...]
    rule: str
    """How it was found: `fields`, `option` or `new word`."""


def phrase(text: str) -> re.Pattern[str]:
    """Matches the text as whole words, in any case unless it is as short as the symbol "He"."""
    flags = re.IGNORECASE if len(text) > 2 else re.NOFLAG
    return re.compile(rf"(?<!\w){re.escape(text)}(?!\w)", flags)


def is_content_word(word: str) -> bool:
    return bool(WORD.fullmatch(word)) and word.lower().replace("’", "'") not in _FUNCTION_WORDS


def find_subject(example: Example, rationale: str) -> str:
    """The example's subject if the question has it, or else what the rationale first repeats."""
    if example.subject and phrase(example.subject).search(example.text):
        return example.subject
    asked, said = list(WORD.finditer(example.question)), WORD.findall(rationale.lower())
    # Function words never match, so a block is a run of content words.
    words = [word[0].lower() if is_content_word(word[0]) else "" for word in asked]
    blocks = SequenceMatcher(None, words, said, autojunk=False).get_matching_blocks()[:-1]
    if not blocks:
        return ""
    first = min(blocks, key=lambda block: block.b)
    return example.question[asked[first.a].start() : asked[first.a + first.size - 1].end()]


def find_object(example: Example, rationale: str, answer: str | None) -> Mention | None:
    """From the example's own fields, else the chosen option, else the first new content word."""
    subject = find_subject(example, rationale)
    subjects = list(phrase(subject).finditer(rationale)) if subject else []

    own = list(filter(None, (example.object, *example.candidates)))
    found = [
        (match, name)
        for name in own
        for match in phrase(name).finditer(rationale)
        if not any(s.start() <= match.start() and match.end() <= s.end() for s in subjects)
    ]
    if found:
        match, name = min(found, key=lambda hit: (hit[0].start(), -hit[0].end()))
        return _mention(match, name, own, "fields")

    if example.choices and answer:
        options = [choice.rstrip(".") for choice in example.choices]
        chosen = options[example.options.index(answer)]
        if mentioned := phrase(chosen).search(rationale):
            return _mention(mentioned, chosen, options, "option")

    asked = {stem(word) for word in WORD.findall(example.text)}
    for word in WORD.finditer(rationale, subjects[0].end() if subjects else 0):
        if len(word[0]) > 1 and is_content_word(word[0]) and stem(word[0]) not in asked:
            return _mention(word, word[0], own, "new word")
    return None


def stem(word: str) -> str:
    return re.sub(r"['’]?s$", "", word.lower())


def _mention(match: re.Match[str], name: str, names: list[str], rule: str) -> Mention:
    others = [other for other in names if other.casefold() != name.casefold()]
    if match[0][0] != name[0]:  # the sentence changed its case, and would change theirs
        recase = str.upper if match[0][0].isupper() else str.lower
        others = [recase(other[:1]) + other[1:] for other in others]
    return Mention(match.start(), match[0], tuple(others), rule)
