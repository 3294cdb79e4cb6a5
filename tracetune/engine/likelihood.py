"""How likely the model finds the end of a text."""

from collections.abc import Iterable, Iterator
from itertools import tee

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.engine.branch import Branch, Edit
from tracetune.engine.engine import Engine
from tracetune.model.tokens import Tokens

_LOGIT_ROWS = 256


def scored(tokens: Tokens, start: int, edits: Iterable[Edit] = ()) -> Branch:
    """The branch that reads the predictions of the tokens from `start` on."""
    return Branch(tokens, tuple(edits), tuple(range(start - 1, len(tokens) - 1)))


@torch.no_grad()
def log_likelihoods(
    engine: Engine, branches: Iterable[Branch]
) -> Iterator[Float[Tensor, " token"]]:
    """For each branch, the log-probability of the token after each position that it reads."""
    finals: list[Tensor] = []
    targets: list[int] = []

    def flush() -> tuple[Tensor, ...]:
        rows = zip(
            torch.cat(finals).split(_LOGIT_ROWS),
            torch.tensor(targets).split(_LOGIT_ROWS),
            strict=True,
        )
        logits = ((engine.model.logits(part), wanted) for part, wanted in rows)
        losses = [
            torch.nn.functional.cross_entropy(part, wanted.to(part.device), reduction="none")
            for part, wanted in logits
        ]
        return torch.cat(losses).neg().cpu().split([len(final) for final in finals])

    asked, run = tee(branches)
    for branch, (final,) in zip(asked, engine.stream(run), strict=True):
        finals.append(final)
        targets += [branch.tokens[position + 1] for position in branch.read]
        if len(targets) >= _LOGIT_ROWS:
            yield from flush()
            finals, targets = [], []
    if finals:
        yield from flush()
