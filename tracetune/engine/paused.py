"""Texts that are run once, and then finished from one block of their last token many times."""

from collections import deque
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.engine.branch import Branch, Site
from tracetune.engine.engine import Engine
from tracetune.engine.layout import Layout
from tracetune.engine.memory import Memory, Pool
from tracetune.engine.tree import Tree
from tracetune.model.tokens import Tokens


class Paused:
    """It keeps the keys and values of all the texts. Gradients reach the edits alone."""

    @torch.no_grad()
    def __init__(self, engine: Engine, texts: Sequence[Tokens], depth: int) -> None:
        self.engine, self.depth = engine, depth
        self._held: dict[Tokens, tuple[list[int], Tensor]] = {}
        waiting = deque(() if engine.model.anatomy.headless else sorted(set(texts)))
        tree, everything = Tree(), Tree()
        for text in waiting:
            everything.add(text, 0)
        self._pool = Pool({}, len(everything.tokens) + len(waiting))
        sites = [Site.after(depth), engine.final]
        while waiting:
            layout, fed = Layout(engine.model, tree), []
            while waiting and layout.size < engine.rows:
                fed.append(waiting.popleft())
                layout.add(Branch(fed[-1]))
            streams, _ = engine.forward(layout.plan(), self._pool, sites)
            for text, rows, stream in zip(fed, layout.finish(), streams, strict=True):
                self._held[text] = rows.own, stream

    def run(self, branches: Sequence[Branch]) -> Float[Tensor, "reading width"]:
        """As `Engine.run` of the last residual stream, to which it leaves other kinds of branch."""
        if not all(map(self._serves, branches)):
            return self.engine.run(branches)[0]
        model, tree, stored = self.engine.model, Tree(), dict[int, int]()
        texts = list(dict.fromkeys(branch.tokens for branch in branches))
        for text in texts:
            stored |= dict(zip(tree.add(text[:-1], 0), self._held[text][0], strict=False))
        tree.mark_done()
        rows = torch.tensor([stored[row] for row in range(tree.done)], dtype=torch.long)
        layers = range(self.depth, model.anatomy.layers)
        memory = Memory({layer: self._pool.select(layer, rows) for layer in layers})
        layout = Layout(model, tree)
        for branch in branches:
            layout.add(branch)
        if tree.pending != len(texts):  # one text is the start of another
            return self.engine.run(branches)[0]
        entry = self.depth, torch.stack([self._held[text][1] for text in texts])
        return self.engine.forward(layout.plan(), memory, [self.engine.final], entry=entry)[0]

    def _serves(self, branch: Branch) -> bool:
        last = (-1, len(branch.tokens) - 1)
        return (
            branch.tokens in self._held
            and all(position in last for position in branch.read)
            and all(
                edit.position in last
                and edit.site.depth >= self.depth
                and isinstance(edit.value, Tensor)
                for edit in branch.edits
            )
        )
