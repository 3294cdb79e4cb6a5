"""A Hugging Face model, with a map of its parts."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tracetune import ranks
from tracetune.errors import InputError
from tracetune.model.anatomy import Anatomy, find_anatomy
from tracetune.model.kernels import Kernels, replaced
from tracetune.model.precision import Precision
from tracetune.model.sharding import gathered, is_sharded
from tracetune.model.upcasting import is_linear


@dataclass(frozen=True)
class Identity:
    """Which model a mask or a ranking belongs to. A copy in another folder is the same model."""

    name: str = field(compare=False)
    family: str
    layers: int
    heads: int
    weights: str
    """A digest of a sample of the weights, the same in float32 and bfloat16, or "" for none."""

    def __str__(self) -> str:
        about = self.family, f"{self.layers} × {self.heads} heads", self.weights
        return f"{self.name} ({', '.join(filter(None, about))})"

    def may_be(self, other: "Identity") -> bool:
        """Until its weights load, a model is known by its shape alone."""
        return self == (other if self.weights else replace(other, weights=""))


class Input(Protocol):
    """Something to be used with a model, such as a mask, an SAE or questions."""

    def require_fit(self, model: "Model") -> None:
        """Raise InputError if it cannot be. The model may have no weights yet."""


@dataclass(eq=False)
class Model:
    network: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    anatomy: Anatomy
    identity: Identity
    """Of the model before any tuning."""
    precision: Precision
    tuned_parameters: int = 0

    @classmethod
    def of(
        cls,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        precision: Precision | None = None,
    ) -> "Model":
        """By default, all work is in the precision of the network's weights."""
        precision = precision or Precision(network.dtype, network.dtype)
        anatomy = find_anatomy(network)
        identity = Identity(
            network.name_or_path,
            anatomy.family,
            anatomy.layers,
            anatomy.heads,
            "" if network.device.type == "meta" else _digest(network, anatomy),
        )
        return cls(network.eval(), tokenizer, anatomy, identity, precision)

    @property
    def blocks(self) -> nn.ModuleList:
        return self.network.get_submodule(self.anatomy.blocks)

    @property
    def device(self) -> torch.device:
        return self.network.get_input_embeddings().weight.device

    def measuring(self) -> AbstractContextManager[None]:
        """Sharded weights are gathered at each call of a module, so no process may skip one."""
        return ranks.in_step() if is_sharded(self.network) else nullcontext()

    def require_same(self, other: Identity | None, what: str) -> None:
        if other is not None and not self.identity.may_be(other):
            raise InputError(
                f"{what} came from another model, {other}, and this is {self.identity}. "
                "Use that model, or run the earlier step again on this one."
            )

    def require_room(self, tokens: int) -> None:
        if tokens > self.anatomy.context:
            raise InputError(
                f"A text of {tokens} tokens does not fit the {self.anatomy.context}-token context "
                f"of {self.identity.name}. Shorten it, or use fewer --shots or --max_new_tokens."
            )

    def logits(
        self, residual: Float[Tensor, "*row width"], tokens: Int[Tensor, " token"] | None = None
    ) -> Float[Tensor, "*row token"]:
        """Apply the final norm, unembedding and soft-cap: for `tokens`, or the whole vocabulary."""
        return self.unembed(residual, tokens).float()

    def unembed(
        self, residual: Float[Tensor, "*row width"], tokens: Int[Tensor, " token"] | None = None
    ) -> Float[Tensor, "*row token"]:
        """As `logits`, but they may be left in the precision of the product."""
        normed = self.network.get_submodule(self.anatomy.final_norm)(residual)
        head = self.network.get_output_embeddings()
        if tokens is not None and is_linear(head):
            bias = None if head.bias is None else head.bias[tokens].float()
            weight = head.weight[tokens].float()
            logits = nn.functional.linear(normed.to(weight), weight, bias)
        else:  # an adapter on the head adds to what its weight alone would give
            with replaced(Kernels(normed.dtype).of(head)):
                logits = head(normed) if tokens is None else head(normed)[..., tokens]
        cap = getattr(self.network.config.get_text_config(), "final_logit_softcapping", None)
        return torch.tanh(logits.float() / cap) * cap if cap else logits


def _digest(network: PreTrainedModel, anatomy: Anatomy) -> str:
    digest = hashlib.sha256()
    for layer, block in enumerate(network.get_submodule(anatomy.blocks)):
        path = anatomy.mlp if layer in anatomy.headless else anatomy.output
        weight = next(block.get_submodule(path).parameters())
        with gathered(weight):
            digest.update(
                weight.detach().flatten()[:256].bfloat16().float().cpu().numpy().tobytes()
            )
    return digest.hexdigest()[:16]
