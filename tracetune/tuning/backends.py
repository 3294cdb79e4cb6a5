"""What differs between plain or DDP training and DeepSpeed: steps, state, and whole weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from tracetune import ranks
from tracetune.model.sharding import gathered
from tracetune.settings import Recipe


def uses_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def make_accelerator(dtype: torch.dtype) -> Accelerator:
    """The model's precision decides DeepSpeed's, whatever the launcher's config says."""
    ranks.state()
    mixed = uses_deepspeed() and dtype == torch.bfloat16
    return Accelerator(mixed_precision="bf16" if mixed else "no", gradient_accumulation_steps=1)


class Plain:
    """One process, or DDP. Trainable parameters are float32 themselves."""

    name = "plain"

    def __init__(self, loss: nn.Module, recipe: Recipe, dtype: torch.dtype) -> None:
        self.accelerator, self.recipe, self.dtype = make_accelerator(dtype), recipe, dtype
        self.trainable = {name: p for name, p in loss.named_parameters() if p.requires_grad}
        self.loss, self.optimizer = self._prepare(loss)

    def _adamw(self, **options: Any) -> torch.optim.Optimizer:
        weights = list(self.trainable.values())
        return torch.optim.AdamW(weights, weight_decay=self.recipe.weight_decay, **options)

    def _prepare(self, loss: nn.Module) -> tuple[Any, Any]:
        # On one process the model stays on the devices that the user chose.
        return self.accelerator.prepare(loss) if ranks.count() > 1 else loss, self._adamw(
            fused=True
        )

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        if last:
            yield
        else:
            with self.accelerator.no_sync(self.loss):
                yield

    def set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def step(self) -> float:
        """Apply the accumulated gradient, and return its norm before clipping."""
        norm = nn.utils.clip_grad_norm_(
            self.trainable.values(), self.recipe.max_grad_norm or torch.inf
        )
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def whole(self, parameter: nn.Parameter) -> Tensor:
        """A parameter's value at its highest precision. All processes must ask together."""
        return parameter.detach()

    def save(self, folder: Path) -> None:
        if ranks.is_main():
            state = {"weights": self.trainable, "optimizer": self.optimizer.state_dict()}
            torch.save(state, folder / "state.pt")

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        state = torch.load(folder / "state.pt", map_location="cpu", weights_only=True)
        for name, parameter in self.trainable.items():
            parameter.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])


class DeepSpeed(Plain):
    """ZeRO keeps the float32 weights and the optimizer's state in shards, and steps by itself."""

    def _prepare(self, loss: nn.Module) -> tuple[Any, Any]:
        for parameter in loss.parameters():  # it holds them all in one type
            if parameter.dtype != self.dtype:
                parameter.data = parameter.data.to(self.dtype)
        config = self.accelerator.state.deepspeed_plugin.deepspeed_config
        # The trainer forms the batches and scales the loss, so DeepSpeed is told of neither.
        config.update(
            train_micro_batch_size_per_gpu=1,
            train_batch_size=ranks.count(),
            gradient_accumulation_steps=1,
            gradient_clipping=self.recipe.max_grad_norm,
        )
        # Its buffers default to 500 million numbers each, however few are trained.
        zero = config["zero_optimization"]
        for buffer in ("reduce_bucket_size", "allgather_bucket_size"):
            zero.setdefault(buffer, 2**24)
        self.name = f"ZeRO-{zero['stage']} on {ranks.count()} processes"
        return self.accelerator.prepare(loss, self._adamw())

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        self.accelerator.sync_gradients = last
        yield

    def step(self) -> float:
        return float(self.loss.get_global_grad_norm())

    def whole(self, parameter: nn.Parameter) -> Tensor:
        from deepspeed.utils import safe_get_full_fp32_param

        if parameter.requires_grad:
            return safe_get_full_fp32_param(parameter)
        with gathered(parameter):
            return parameter.detach().clone()

    def save(self, folder: Path) -> None:
        self.loss.save_checkpoint(folder, "zero", exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        if self.loss.load_checkpoint(folder, "zero", load_module_strict=False)[0] is None:
            raise FileNotFoundError(folder / "zero")
