"""The check that a model passes as it loads: the engine reproduces it, and its parts add up."""

import torch
from torch import Tensor

from tracetune.engine.branch import SITE_KINDS, Branch, Site
from tracetune.engine.engine import Engine
from tracetune.model.anatomy import unsupported
from tracetune.model.model import Model


@torch.no_grad()
def check_model(model: Model) -> None:
    """Raise InputError, naming the family, if results on this model could be wrong."""
    network, anatomy = model.network, model.anatomy
    tolerance = 2e-3 if model.precision.analysis == torch.float32 else 0.15

    def require(actual: Tensor, expected: Tensor, failure: str) -> None:
        error = (actual.float().to(expected.device) - expected.float()).norm()
        if not error <= tolerance * expected.float().norm():
            raise unsupported(network, failure)

    text = tuple(model.tokenizer("The capital of France is Paris")["input_ids"][:8])
    other = (*text[:2], *text[:1:-1])
    sites = [Site(kind, layer) for layer in range(anatomy.layers) for kind in SITE_KINDS]
    sites = [site for site in sites if site.kind != "z" or site.layer not in anatomy.headless]
    try:
        readings = Engine(model).run([Branch(other), Branch(text)], sites)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise unsupported(network, f"its blocks cannot share a prefix ({error})") from error

    read = dict(zip(sites, readings, strict=True))
    for layer, block in enumerate(model.blocks):
        before, attention = read[Site("resid_pre", layer)], read[Site("attn_out", layer)]
        mlp, after = read[Site("mlp_out", layer)], read[Site("resid_post", layer)]
        total = before.to(mlp.device) + attention + mlp
        require(total, after, "its attention and MLP outputs do not sum to the residual stream")
        if (z := read.get(Site("z", layer))) is None:
            continue
        if z.shape[-1] != anatomy.heads * anatomy.head_width:
            raise unsupported(network, "its heads are not of the width that its config states")
        projected = block.get_submodule(anatomy.output)(z)
        if anatomy.attention_norm:
            projected = block.get_submodule(anatomy.attention_norm)(projected)
        require(projected, attention, "its heads do not sum to the attention output")
    stock = network(torch.tensor([other, text], device=model.device), use_cache=False).logits
    require(model.logits(readings[-1]), stock[:, -1], "the engine does not reproduce its logits")
