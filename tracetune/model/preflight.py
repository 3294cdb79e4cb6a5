"""Mistakes that a model's config and tokenizer can show, before its weights load."""

from collections.abc import Sequence
from pathlib import Path

from tracetune.data.example import Questions
from tracetune.data.prompts import Prompter, ask
from tracetune.model.anatomy import find_anatomy
from tracetune.model.loading import load_skeleton, load_tokenizer
from tracetune.model.model import Identity, Model
from tracetune.tuning.mask import Mask


def preflight(
    name: str | Path, sets: Sequence[Questions] = (), reply: int = 0, mask: Mask | None = None
) -> None:
    """The mask must fit the model, and each set's longest question and its `reply` the context."""
    network = load_skeleton(name)
    anatomy = find_anatomy(network)
    if mask:
        mask.check(anatomy)
    identity = Identity(str(name), anatomy.family, anatomy.layers, anatomy.heads, "")
    model = Model(network, load_tokenizer(name), anatomy, identity)
    for questions in sets:
        longest = max(questions.examples, key=lambda example: len(ask(example)))
        model.require_room(len(Prompter(model, questions.shots).encode(longest)) + reply)
