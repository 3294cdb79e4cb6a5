"""The slow, obvious version of each algorithm: one text at a time, through the stock forward."""

from contextlib import ExitStack

import torch

from tracetune.engine.branch import SITE_KINDS, Site, Source


def forward(model, tokens, change=lambda site, rows: rows):
    """The logits and every site's activations, with `change` applied at each site."""
    anatomy, seen = model.anatomy, {}

    def visit(site, value):
        rows = value[0] if isinstance(value, tuple) else value
        seen[site] = change(site, rows[0].clone())
        return (seen[site][None], *value[1:]) if isinstance(value, tuple) else seen[site][None]

    with ExitStack() as hooks:
        for layer, block in enumerate(model.blocks):
            paths = {
                "resid_pre": "",
                "z": anatomy.output,
                "attn_out": anatomy.attention_norm or anatomy.attention,
                "mlp_out": anatomy.mlp_norm or anatomy.mlp,
                "resid_post": "",
            }
            for kind, path in paths.items():
                module, site = block.get_submodule(path), Site(kind, layer)
                register = (
                    module.register_forward_pre_hook
                    if kind in ("resid_pre", "z")
                    else module.register_forward_hook
                )
                hooks.enter_context(register(lambda *call, site=site: visit(site, call[-1])))
        logits = model.network(torch.tensor([tokens], device=model.device), use_cache=False).logits
    return logits[0], seen


def branch(model, branch, frozen="nothing"):
    """The logits and activations of one edited text."""
    width = model.anatomy.head_width
    held = {"nothing": (), "heads": ("z",), "heads and mlps": ("z", "mlp_out")}[frozen]
    sources = [edit.value.tokens for edit in branch.edits if isinstance(edit.value, Source)]
    clean = {tokens: forward(model, tokens)[1] for tokens in [branch.tokens, *sources]}

    def change(site, rows):
        if site.kind in held:
            rows = clean[branch.tokens][site].clone()
        for edit in branch.edits:
            if edit.site != site:
                continue
            part = slice(None)
            if edit.head is not None:
                part = slice(edit.head * width, (edit.head + 1) * width)
            old, value = rows[edit.position, part].clone(), edit.value
            if isinstance(value, Source):
                value = clean[value.tokens][site][value.position, part]
            value = torch.zeros_like(old) if value is None else value
            rows[edit.position, part] = edit.combine(old[None], value[None])[0]
        return rows

    return forward(model, branch.tokens, change)


def all_sites(model):
    return [Site(kind, layer) for layer in range(model.anatomy.layers) for kind in SITE_KINDS]


def generate(model, prompt, max_new_tokens, finished=lambda reply: False):
    """An argmax loop with no cache."""
    reply = []
    while len(reply) < max_new_tokens and not (reply and finished(reply)):
        reply.append(int(forward(model, (*prompt, *reply))[0][-1].argmax()))
    return tuple(reply)
