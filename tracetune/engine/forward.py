"""One pass through the stock model's blocks, with the hooks that edit and read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tracetune.engine.attention import IMPLEMENTATION, MaskRule, TreeAttention
from tracetune.engine.branch import Frozen, Site, SiteKind
from tracetune.engine.layout import Plan
from tracetune.engine.memory import Memory
from tracetune.engine.mixers import unshared
from tracetune.model.kernels import Kernels, replaced
from tracetune.model.model import Model

type Call = tuple[tuple[Any, ...], dict[str, Any]]
type Entry = tuple[int, Float[Tensor, "row width"]]
"""A block to start at, and the clean rows' residual stream before it."""


@dataclass(frozen=True)
class Pass:
    model: Model
    kernels: Kernels
    plan: Plan
    memory: Memory
    sites: Sequence[Site]
    frozen: Frozen = "nothing"
    checkpointing: bool = False
    entry: Entry | None = None
    _readings: dict[Site, Tensor] = field(default_factory=dict)

    def run(self) -> list[Float[Tensor, "reading width"]]:
        """What each site holds at the plan's rows. Blocks past the last site do not run."""
        with self._tree_attention():
            return self._run()

    def _run(self) -> list[Float[Tensor, "reading width"]]:
        last = max(site.blocks_needed for site in self.sites)
        calls = self._block_calls()
        first, rows = self.entry or (0, calls[0][0][0][0, : self.plan.clean])
        stream = rows[None]
        for depth in range(first, last + 1):
            stream = self._widen(stream, depth)
            stream = self._visit(Site("resid_post", depth - 1), stream)
            stream = self._visit(Site("resid_pre", depth), stream)
            if depth < last:
                block = partial(self._block, depth, calls[depth])
                if self.checkpointing and torch.is_grad_enabled():
                    block = partial(checkpoint, block, use_reentrant=False)
                stream = block(stream)
        return [self._readings[site] for site in self.sites]

    def _block_calls(self) -> list[Call]:
        """Let the model prepare embeddings, rotations and masks, and note what each block gets."""
        calls: list[Call] = []
        # In a wider type than the products', the rotations would widen the queries and keys.
        rounded = cache(lambda tables: tuple(table.to(self.kernels.dtype) for table in tables))

        def note(*args: Any, **kwargs: Any) -> Tensor:
            if isinstance(rotations := kwargs.get("position_embeddings"), tuple):
                kwargs["position_embeddings"] = rounded(rotations)
            calls.append((args, kwargs))
            return args[0]

        tokens = self.plan.tokens[None]
        with replaced(dict.fromkeys(self.model.blocks, note)):
            self.model.network.base_model(
                input_ids=tokens,
                position_ids=self.plan.positions[None],
                # Without a mask, transformers takes each fall in the positions for a new text.
                attention_mask=torch.ones_like(tokens),
                use_cache=False,
            )
        return calls

    def _block(self, layer: int, call: Call, stream: Tensor) -> Tensor:
        """Hooks are set for one call, so that checkpointing's second call gets them too."""
        block, anatomy = self.model.blocks[layer], self.model.anatomy

        def prepare(argument: Any) -> Any:
            if isinstance(argument, MaskRule):
                variants = self.frozen == "nothing"
                note = partial(self._readings.__setitem__, Site("pattern", layer))
                on_pattern = note if wanted("pattern") else None
                return TreeAttention(
                    self.plan, self.memory, layer, argument.rule, variants, on_pattern
                )
            return _first_rows(argument, stream.shape[1])

        def wanted(kind: SiteKind) -> bool:
            return (kind, layer) in self.plan.patches or (kind, layer) in self.sites

        def visit(kind: SiteKind, rows: Tensor) -> Tensor:
            return self._visit(Site(kind, layer), self._widen(rows, layer))

        def clean_only(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
            narrow = partial(_first_rows, count=self.plan.clean)
            return narrow(args), {name: narrow(value) for name, value in kwargs.items()}

        with ExitStack() as hooks:

            def before(path: str, change: Callable[..., Call]) -> None:
                module = block.get_submodule(path)
                hooks.enter_context(
                    module.register_forward_pre_hook(
                        lambda _, *call: change(*call), with_kwargs=True
                    )
                )

            def after(path: str, kind: SiteKind) -> None:
                def hook(module: nn.Module, args: Any, output: Any) -> Any:
                    if isinstance(output, tuple):
                        return visit(kind, output[0]), *output[1:]
                    return visit(kind, output)

                hooks.enter_context(block.get_submodule(path).register_forward_hook(hook))

            # A frozen part runs on the clean rows alone, and each variant takes its twin's output.
            heads_frozen, mlps_frozen = self.frozen != "nothing", self.frozen == "heads and mlps"
            mixer = anatomy.mixer_at(layer)
            if mixer != anatomy.attention:
                module, heads_frozen = block.get_submodule(mixer), False
                hooks.enter_context(
                    replaced({module: partial(unshared, self.plan, module.forward)})
                )
            if heads_frozen:
                before(anatomy.attention, clean_only)
            if wanted("mlp_in"):
                before(anatomy.mlp, lambda args, kwargs: ((visit("mlp_in", args[0]),), kwargs))
            if mlps_frozen:
                before(anatomy.mlp, clean_only)
            if heads_frozen or wanted("z"):
                before(anatomy.output, lambda args, kwargs: ((visit("z", args[0]),), kwargs))
            if wanted("attn_out"):
                after(anatomy.attention_norm or mixer, "attn_out")
            if mlps_frozen or wanted("mlp_out"):
                after(anatomy.mlp_norm or anatomy.mlp, "mlp_out")
            hooks.enter_context(replaced(self.kernels.of(block)))
            if self.checkpointing:
                hooks.enter_context(self._tree_attention())
            args, kwargs = call
            return block(
                stream, *map(prepare, args[1:]), **{k: prepare(v) for k, v in kwargs.items()}
            )

    def _widen(self, rows: Float[Tensor, "1 row width"], depth: int) -> Tensor:
        """Append the missing variants that exist at this depth, as copies of their twins."""
        missing = self.plan.twins[rows.shape[1] : self.plan.live[depth]].to(rows.device)
        return torch.cat([rows, rows.index_select(1, missing)], 1) if len(missing) else rows

    def _visit(self, site: Site, rows: Float[Tensor, "1 row width"]) -> Tensor:
        for patch in self.plan.patches.get(site, ()):
            with torch.autocast(rows.device.type, enabled=False):  # an edit may run an SAE
                rows = patch(rows)
        if site in self.sites:
            read = self.plan.read
            read = torch.where(read < rows.shape[1], read, self.plan.twins[read])
            self._readings[site] = rows[0].index_select(0, read.to(rows.device))
        return rows

    @contextmanager
    def _tree_attention(self) -> Iterator[None]:
        config = self.model.network.config
        stock, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
        try:
            yield
        finally:
            config._attn_implementation = stock


def _first_rows(argument: Any, count: int) -> Any:
    if isinstance(argument, tuple):
        return tuple(_first_rows(part, count) for part in argument)
    return argument[:, :count] if isinstance(argument, Tensor) and argument.ndim > 1 else argument
