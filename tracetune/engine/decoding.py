"""Decoding many prompts off their shared prefix, each with its own edits."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tracetune.engine.branch import Branch, Prompt, Source
from tracetune.engine.engine import Engine
from tracetune.engine.layout import Layout, Rows
from tracetune.engine.memory import Pool
from tracetune.model.sharding import is_sharded
from tracetune.model.tokens import Tokens, shared_length

type Choose = Callable[[Float[Tensor, "text vocabulary"]], Int[Tensor, " text"]]

_MOST_TEXTS = 256
"""Texts decoded together. Each holds a vocabulary's logits."""
_PACKED_FROM = 1024
"""So many tokens repay the packing of the weights."""


@dataclass
class _Text:
    index: int
    prompt: Prompt
    reply: list[int] = field(default_factory=list)
    rows: Rows | None = None

    @property
    def depth(self) -> int:
        """How many blocks run as they would without its edits."""
        edits = self.prompt.edits + self.prompt.ongoing
        return min((edit.site.depth for edit in edits), default=0)


type Step = Callable[[deque[_Text]], tuple[list[_Text], Float[Tensor, "text width"]]]
"""Takes as many waiting texts as fit in a pass, and returns their last residual streams."""


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def sampled(device: torch.device, seed: int, temperature: float = 1.0) -> Choose:
    draw = torch.Generator(device).manual_seed(seed)

    def choose(logits: Tensor) -> Tensor:
        weights = (logits.to(device) / temperature).softmax(-1)
        return torch.multinomial(weights, 1, generator=draw)[:, 0]

    return choose


@torch.no_grad()
def generate(
    engine: Engine,
    prompts: Sequence[Tokens | Prompt],
    max_new_tokens: int,
    finished: Callable[[int, list[int]], bool] = lambda index, reply: False,
    choose: Choose = greedy,
) -> Iterator[tuple[int, Tokens]]:
    """Yield each prompt's index and reply as it ends: once `finished`, or at the limit.

    The checkpoint's generation config plays no part.
    """
    engine = engine.decoder
    if len(prompts) * max_new_tokens >= _PACKED_FROM:
        engine.kernels.pack(engine.memory)
    # ZeRO-3 would keep tensors that it made in inference mode, and training cannot use those.
    inference = torch.no_grad if is_sharded(engine.model.network) else torch.inference_mode
    texts = [_Text(i, p if isinstance(p, Prompt) else Prompt(p)) for i, p in enumerate(prompts)]
    for text in texts:
        engine.model.require_room(len(text.prompt.tokens) + max_new_tokens)
    queue = deque(sorted(texts, key=lambda text: text.prompt.tokens))
    while queue:
        wave, rows = _next_wave(engine, queue, max_new_tokens)
        waiting, ended = deque(wave), set()
        step = _uncached(engine) if engine.model.anatomy.headless else _cached(engine, rows)
        try:
            while waiting:
                with inference():
                    fed, finals = step(waiting)
                chosen = choose(engine.unembed(finals).float()).tolist()
                for text, token in zip(fed, chosen, strict=True):
                    text.reply.append(token)
                    if len(text.reply) == max_new_tokens or finished(text.index, text.reply):
                        text.rows = None
                        ended.add(text.index)
                        yield text.index, tuple(text.reply)
                    else:
                        waiting.append(text)
        except torch.OutOfMemoryError:
            if len(wave) == 1:
                raise
            engine.shrink(rows)
            queue.extendleft(_Text(t.index, t.prompt) for t in wave[::-1] if t.index not in ended)
        del step  # its keys and values, before the next wave sets its own aside


def _next_wave(engine: Engine, queue: deque[_Text], max_new_tokens: int) -> tuple[list[_Text], int]:
    """Texts whose keys and values fit the memory budget together, and the most rows they take."""
    anatomy, size = engine.model.anatomy, engine.dtype.itemsize
    budget = engine.memory // (2 * anatomy.layers * anatomy.kv_heads * anatomy.head_width * size)
    wave: list[_Text] = []
    rows = 0
    while queue and len(wave) < _MOST_TEXTS:
        needed = _most_rows(queue[0].prompt, wave[-1].prompt.tokens if wave else (), max_new_tokens)
        if wave and rows + needed > budget:
            break
        wave.append(queue.popleft())
        rows += needed
    return wave, rows


def _most_rows(prompt: Prompt, before: Tokens, max_new_tokens: int) -> int:
    """An edited token may take two: its own, and one without the edit."""
    length, edits = len(prompt.tokens), prompt.edits + prompt.ongoing * max_new_tokens
    first = min((edit.position % length for edit in prompt.edits), default=length - 1)
    rows = length - shared_length(before, prompt.tokens[:first]) + max_new_tokens
    sources = sum(len(edit.value.tokens) for edit in edits if isinstance(edit.value, Source))
    return rows + sources + (length - first + max_new_tokens if edits else 0)


def _cached(engine: Engine, rows: int) -> Step:
    layers = engine.model.anatomy.layers
    tree, prefix = engine.start(layers)
    pool = Pool(prefix, tree.done + rows)

    def step(waiting: deque[_Text]) -> tuple[list[_Text], Tensor]:
        # Texts that have said the same share the blocks below their edits, while that pays.
        saved: Counter[tuple[int, int]] = Counter()
        for text in waiting:
            if text.rows:
                saved[text.rows.clean[-1], text.reply[-1]] += text.depth
        layout, fed = Layout(engine.model, tree), []
        while waiting and layout.size < engine.rows:
            fed.append(text := waiting.popleft())
            if text.rows:
                ongoing = tuple(edit.at(-1) for edit in text.prompt.ongoing)
                shares = text.depth and saved[text.rows.clean[-1], text.reply[-1]] > layers
                branch = Branch((*text.prompt.tokens, *text.reply), ongoing)
                layout.add_next(branch, text.rows, text.depth if shares else None)
            else:
                layout.add(Branch(text.prompt.tokens, text.prompt.edits))
        first = not pool.trunk
        (finals,) = engine.forward(layout.plan(), pool, [engine.final])
        if first:
            engine.remember(tree, pool)
        for text, rows in zip(fed, layout.finish(), strict=True):
            text.rows = rows
        return fed, finals

    return step


def _uncached(engine: Engine) -> Step:
    def step(waiting: deque[_Text]) -> tuple[list[_Text], Tensor]:
        fed = [waiting.popleft() for _ in range(len(waiting))]
        return fed, engine.run(text.prompt.continued(text.reply) for text in fed)[0]

    return step
