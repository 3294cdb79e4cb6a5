"""Decoding many prompts off their shared prefix."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tracetune.engine.engine import Engine
from tracetune.engine.forward import Pass
from tracetune.engine.layout import Layout
from tracetune.engine.memory import Pool
from tracetune.engine.tree import Tree
from tracetune.model.tokens import Tokens, shared_length

Choose = Callable[[Float[Tensor, "text vocabulary"]], Int[Tensor, " text"]]

_MOST_TEXTS = 256
"""Texts decoded together. Each holds a vocabulary's logits."""


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@torch.no_grad()
def generate(
    engine: Engine,
    prompts: Sequence[Tokens],
    max_new_tokens: int,
    finished: Callable[[int, list[int]], bool] = lambda index, reply: False,
    choose: Choose = greedy,
) -> Iterator[tuple[int, Tokens]]:
    """Yield each prompt's index and reply as it ends: once `finished`, or at the limit.

    The checkpoint's generation config plays no part.
    """
    for prompt in prompts:
        engine.model.require_room(len(prompt) + max_new_tokens)
    for wave, rows in _waves(engine, prompts, max_new_tokens):
        tree, prefix = engine.start(engine.model.anatomy.layers)
        pool = Pool(prefix, tree.done + rows)
        replies: dict[int, list[int]] = {index: [] for index in wave}
        waiting = deque((index, list[int](), prompts[index]) for index in wave)
        while waiting:
            for index, path, token in _step(engine, tree, pool, waiting, choose):
                reply = replies[index]
                reply.append(token)
                if len(reply) == max_new_tokens or finished(index, reply):
                    yield index, tuple(reply)
                else:
                    waiting.append((index, path, (token,)))


def _waves(
    engine: Engine, prompts: Sequence[Tokens], max_new_tokens: int
) -> Iterator[tuple[list[int], int]]:
    """Prompts whose keys and values fit the memory budget together, and the most rows they take."""
    anatomy, size = engine.model.anatomy, engine.model.network.dtype.itemsize
    budget = engine.memory // (2 * anatomy.layers * anatomy.kv_heads * anatomy.head_width * size)
    wave: list[int] = []
    rows = 0
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt = prompts[index]
        shared = shared_length(prompts[wave[-1]], prompt[:-1]) if wave else 0
        if wave and (
            rows + len(prompt) - shared + max_new_tokens > budget or len(wave) == _MOST_TEXTS
        ):
            yield wave, rows
            wave, rows, shared = [], 0, 0
        wave.append(index)
        rows += len(prompt) - shared + max_new_tokens
    if wave:
        yield wave, rows


def _step(
    engine: Engine,
    tree: Tree,
    pool: Pool,
    waiting: deque[tuple[int, list[int], Tokens]],
    choose: Choose,
) -> list[tuple[int, list[int], int]]:
    """Run the new tokens of as many waiting texts as fit in a pass, and choose each one's next."""
    layout, fed = Layout(engine.model, tree), []
    while waiting and layout.size < engine.rows:
        index, path, tokens = waiting.popleft()
        fed.append((index, layout.add_next(path, tokens)))
    first = not pool.trunk
    (final,) = Pass(engine.model, layout.plan(), pool, [engine.final]).run()
    if first:
        engine.remember(tree, pool)
    tree.mark_done()
    chosen = choose(engine.model.logits(final)).tolist()
    return [(index, path, token) for (index, path), token in zip(fed, chosen, strict=True)]
