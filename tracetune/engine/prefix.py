"""A prefix that all the passes of a training step share, forwards and backwards."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.engine.branch import Branch
from tracetune.engine.engine import Engine
from tracetune.engine.layout import Layout
from tracetune.engine.memory import KeysValues, Memory
from tracetune.engine.tree import Tree
from tracetune.model.tokens import Tokens


class SharedPrefix:
    """Each pass but the last attends to detached keys and values, which collect its gradient.

    The last pass attends to the real ones, and sends all of that gradient through the prefix.
    """

    def __init__(self, engine: Engine, tokens: Tokens) -> None:
        self.engine, self.tokens = engine, tokens
        memory = Memory({})
        self._run(Tree(), memory, [Branch((*tokens, 0))])  # the trunk ends before what is read
        self._computed = dict(memory.trunk)
        self._detached = {layer: _detached(pair) for layer, pair in self._computed.items()}

    def run(self, branches: Iterable[Branch], last: bool) -> Float[Tensor, "reading width"]:
        memory = Memory(self._computed if last else self._detached)
        return self._run(Tree(self.tokens), memory, branches)

    def collected(self) -> Float[Tensor, ""]:
        """A term for the last pass's loss, whose gradient is what the earlier passes collected."""
        terms = [
            (real * copy.grad).sum(dtype=torch.float32).to(self.engine.model.device)
            for layer, pair in self._computed.items()
            for real, copy in zip(pair, self._detached[layer], strict=True)
            if copy.grad is not None
        ]
        return sum(terms, torch.zeros((), device=self.engine.model.device))

    def _run(self, tree: Tree, memory: Memory, branches: Iterable[Branch]) -> Tensor:
        layout = Layout(self.engine.model, tree)
        for branch in branches:
            layout.add(branch)
        return self.engine.forward(layout.plan(), memory, [self.engine.final])[0]


def _detached(pair: KeysValues) -> KeysValues:
    keys, values = (part.detach().requires_grad_(part.requires_grad) for part in pair)
    return keys, values
