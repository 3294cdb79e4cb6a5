"""Reading what a head writes, as the tokens that it promotes."""

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune.model.model import Model
from tracetune.model.tokens import decode


def head_output(
    model: Model, layer: int, head: int, z: Float[Tensor, " heads*width"]
) -> Float[Tensor, " width"]:
    """Its part of the attention block's output, without the bias that all heads share."""
    anatomy, block = model.anatomy, model.blocks[layer]
    own_and_none = torch.zeros(2, anatomy.heads, anatomy.head_width, dtype=z.dtype, device=z.device)
    own_and_none[0, head] = z.view(anatomy.heads, -1)[head]
    with_bias, bias = block.get_submodule(anatomy.output)(own_and_none.flatten(1))
    # A norm after attention changes the direction by its weights, and the lens undoes its scale.
    norm = block.get_submodule(anatomy.attention_norm) if anatomy.attention_norm else None
    return norm(with_bias - bias) if norm else with_bias - bias


def top_tokens(
    model: Model, vectors: Float[Tensor, "vector width"], count: int = 20
) -> list[list[str]]:
    tops = model.logits(vectors).topk(count).indices.tolist()
    return [[decode(model.tokenizer, [token]) for token in top] for top in tops]
