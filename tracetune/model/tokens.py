"""From text to token ids and positions."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import ne

from transformers import PreTrainedTokenizerBase

type Tokens = tuple[int, ...]
type Span = tuple[int, int]


@dataclass(frozen=True)
class Prediction:
    """After `tokens`, the model chooses between `target` and `rivals`."""

    tokens: Tokens
    target: int
    rivals: Tokens = ()


@dataclass(frozen=True, eq=False)
class Passage:
    """A prompt and a reply, with the characters that each token covers."""

    text: str
    tokens: Tokens
    offsets: list[Span]
    question: int
    """The character at which the question starts. Worked examples come before it."""
    asked: int
    """Where it ends, with its choices. What lies between here and the reply is the template's."""
    reply: int
    add_special_tokens: bool

    @classmethod
    def of(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        text: str,
        question: Span,
        reply: int,
        special: bool,
    ) -> "Passage":
        encoded = tokenizer(text, add_special_tokens=special, return_offsets_mapping=True)
        tokens, offsets = tuple(encoded["input_ids"]), encoded["offset_mapping"]
        return cls(text, tokens, offsets, *question, reply, special)

    def token_at(self, character: int) -> int:
        """The first token that holds the character, or that follows it."""
        return min(
            bisect_right(self.offsets, character, key=lambda span: span[1]), len(self.tokens) - 1
        )

    def tokens_in(self, span: Span) -> range:
        return range(self.token_at(span[0]), self.token_at(span[1] - 1) + 1)

    def piece(self, index: int) -> str:
        """A token's own text, with any space that the offsets leave out."""
        return self.text[self.offsets[index - 1][1] if index else 0 : self.offsets[index][1]]


def shared_length(*sequences: Sequence[int]) -> int:
    """How many leading items the sequences have in common."""
    if not sequences:
        return 0
    # All the others lie between these two in order, so they share what these share.
    first, last = min(texts := list(map(tuple, sequences))), max(texts)
    return next(compress(count(), map(ne, first, last, strict=False)), len(first))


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
