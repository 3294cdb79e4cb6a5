"""From text to token ids and positions."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from transformers import PreTrainedTokenizerBase

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Prediction:
    """After `tokens`, the model chooses between `target` and `rivals`."""

    tokens: Tokens
    target: int
    rivals: Tokens = ()


def shared_length(*sequences: Sequence[int]) -> int:
    """How many leading items the sequences have in common."""
    return len(os.path.commonprefix(cast(Any, sequences)))  # noqa: RUF071


def decode(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
    return tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


def branch_point(
    tokenizer: PreTrainedTokenizerBase, start: int, target: Tokens, rivals: Sequence[Tokens]
) -> Prediction | None:
    """Where whole texts, each encoded with its answer, first part ways at or after `start`.

    A bare space never stands for an answer. A rival that agrees with the target for longer than
    another does is left out, because the two cannot be told apart at that token.
    """
    rivals = [rival for rival in rivals if shared_length(target, rival) < len(target)]
    for at in range(max(start, 1), len(target)):
        others = [r[at] for r in rivals if len(r) > at and r[:at] == target[:at]]
        differing = [token for token in others if token != target[at]]
        words = [token for token in differing if decode(tokenizer, [token]).strip()]
        if decode(tokenizer, [target[at]]).strip() and (words or not others):
            return Prediction(target[:at], target[at], tuple(dict.fromkeys(words)))
    return None
