"""What features promote, through the logit lens, and how much that favours given tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.interpret.heads import top_tokens
from tracetune.model.model import Model
from tracetune.sae.dictionary import Dictionary

_LATENTS_AT_ONCE = 2**14
_PROMOTED = 8


@dataclass(frozen=True)
class ActiveFeature:
    feature: int
    activation: float
    promotes: list[str]
    link: str


@torch.no_grad()
def active_features(
    model: Model, sae: Dictionary, activations: Float[Tensor, " latent"], count: int
) -> list[ActiveFeature]:
    values, features = activations.topk(min(count, int((activations > 0).sum())))
    promoted = top_tokens(model, _as_stream(model, sae.directions(features)), _PROMOTED)
    rows = zip(features.tolist(), values.tolist(), promoted, strict=True)
    return [ActiveFeature(at, value, tokens, sae.link(at)) for at, value, tokens in rows]


@torch.no_grad()
def relevance(
    model: Model, sae: Dictionary, features: list[int], tokens: Sequence[int]
) -> Float[Tensor, "feature token"]:
    """How many standard deviations a token's logit lies above the rest of the vocabulary's."""
    logits = model.logits(_as_stream(model, sae.directions(features)))
    spread, mean = torch.std_mean(logits, -1, keepdim=True)
    return ((logits[:, list(tokens)] - mean) / spread).cpu()


@torch.no_grad()
def best_features(
    model: Model, sae: Dictionary, right: Sequence[int], said: Sequence[int], count: int
) -> list[list[int]]:
    """For each right token, the features that most raise it: over the one said, if that differs."""
    tokens = torch.tensor([*right, *said])
    wrong = torch.tensor(right) != torch.tensor(said)
    gains = []
    for start in range(0, len(sae), _LATENTS_AT_ONCE):
        directions = sae.directions(slice(start, start + _LATENTS_AT_ONCE))
        raised, rival = model.logits(_as_stream(model, directions), tokens).cpu().chunk(2, 1)
        gains.append(raised - rival * wrong)
    return torch.cat(gains).topk(min(count, len(sae)), 0).indices.T.tolist()


def _as_stream(model: Model, directions: Tensor) -> Tensor:
    return directions.to(model.device, model.precision.analysis)
