"""Shuffled batches of a model's activations, the same on any number of processes."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tracetune import ranks
from tracetune.engine.branch import Branch, Site
from tracetune.engine.engine import Engine
from tracetune.errors import InputError
from tracetune.model.model import Model
from tracetune.sae.corpus import read_lines, sequences
from tracetune.sae.settings import SaeRecipe

type Texts = Sequence[Int[np.ndarray, " 1+token"]]


@torch.no_grad()
def read_sites(
    engine: Engine, texts: Texts, sites: Sequence[Site]
) -> tuple[Float[Tensor, "token width"], ...]:
    """Without each text's first token, whose activations are outsized and say nothing of it."""
    branches = (Branch(tuple(text.tolist()), read=tuple(range(1, len(text)))) for text in texts)
    return engine.run(branches, sites)


@lru_cache(1)
def _order(lanes: int, depth: int, *seed: int) -> Int[np.ndarray, "lane token"]:
    return np.random.default_rng(seed).permuted(np.tile(np.arange(depth), (lanes, 1)), axis=1)


class Batches:
    """A buffer is cut into a lane of consecutive tokens for each place in a batch.

    A batch takes one token of each lane, so a process needs only the text of its own lanes.
    """

    def __init__(
        self, model: Model, sources: Sequence[str], sites: Sequence[Site], recipe: SaeRecipe
    ) -> None:
        if recipe.batch_size % ranks.count():
            raise InputError(f"Make --batch_size a multiple of the {ranks.count()} processes.")
        model.require_room(recipe.context + 1)
        self.engine = Engine(model, dtype=model.precision.fast)
        self.sources, self.sites, self.recipe = sources, sites, recipe
        self.fresh = math.ceil(recipe.tokens / recipe.batch_size)
        self.epochs = 1
        stream = self._text()
        self.held_out = list(islice(stream, recipe.held_out))
        if not (first := list(islice(stream, 1))):
            raise InputError(
                f"The text has only {len(self.held_out)} sequences of {recipe.context} tokens, and "
                f"{recipe.held_out} are held out. Give more text, or lower --held_out."
            )
        self._stream, self._taken = chain(first, stream, self._again()), 0
        self._index: int | None = None
        self._buffers: list[Float[Tensor, "lane token width"]] = []

    def __len__(self) -> int:
        return self.fresh * self.recipe.passes

    def __getitem__(self, step: int) -> list[Float[Tensor, "lane width"]]:
        """This process's share of a batch, for each site. Steps must not go back a buffer."""
        recipe = self.recipe
        index, within = divmod(step, recipe.buffer * recipe.passes)
        depth = min(recipe.buffer, self.fresh - index * recipe.buffer)
        lanes = recipe.batch_size // ranks.count()
        own = slice(ranks.index() * lanes, (ranks.index() + 1) * lanes)
        if index != self._index:
            self._buffers.clear()
            self._buffers, self._index = self._fill(index, depth, own), index
        turn, column = divmod(within, depth)
        order = _order(recipe.batch_size, depth, recipe.seed, index, turn)
        tokens = torch.from_numpy(order[own, column])
        return [rows[torch.arange(lanes), tokens].float() for rows in self._buffers]

    def _fill(self, index: int, depth: int, own: slice) -> list[Tensor]:
        context, batch = self.recipe.context, self.recipe.batch_size
        before = index * math.ceil(self.recipe.buffer * batch / context)
        first, offset = divmod(own.start * depth, context)
        start, stop = before + first, before + math.ceil(own.stop * depth / context)
        texts = list(islice(self._stream, start - self._taken, stop - self._taken))
        self._taken, count = stop, (own.stop - own.start) * depth
        readings = read_sites(self.engine, texts, self.sites)
        return [rows[offset : offset + count].unflatten(0, (-1, depth)) for rows in readings]

    def _text(self) -> Iterator[np.ndarray]:
        return sequences(
            self.engine.model, read_lines(self.sources), self.recipe.context, self.recipe.seed
        )

    def _again(self) -> Iterator[np.ndarray]:
        while True:
            self.epochs += 1
            yield from islice(self._text(), self.recipe.held_out, None)
