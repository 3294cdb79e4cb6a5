"""The slow, obvious version of each algorithm: one text at a time, through the stock forward."""

import copy
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch

from tracetune.engine.branch import SITE_KINDS, Branch, Edit, Site, Source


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
                "attn_out": anatomy.attention_norm or anatomy.mixer_at(layer),
                "mlp_in": anatomy.mlp,
                "mlp_out": anatomy.mlp_norm or anatomy.mlp,
                "resid_post": "",
            }
            if layer in anatomy.headless:
                del paths["z"]
            for kind, path in paths.items():
                module, site = block.get_submodule(path), Site(kind, layer)
                register = (
                    module.register_forward_pre_hook
                    if kind in ("resid_pre", "z", "mlp_in")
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
    sites = [Site(kind, layer) for layer in range(model.anatomy.layers) for kind in SITE_KINDS]
    return [site for site in sites if site.kind != "z" or site.layer not in model.anatomy.headless]


def generate(model, prompt, max_new_tokens, finished=lambda reply: False):
    """An argmax loop with no cache."""
    reply = []
    while len(reply) < max_new_tokens and not (reply and finished(reply)):
        reply.append(int(forward(model, (*prompt, *reply))[0][-1].argmax()))
    return tuple(reply)


def steered(model, prompt, max_new_tokens):
    """That loop, with the prompt's edits, and its ongoing ones at each generated token."""
    tokens, edits = prompt.tokens, [e.at(e.position % len(prompt.tokens)) for e in prompt.edits]
    for _ in range(max_new_tokens):
        tokens += (int(branch(model, Branch(tokens, tuple(edits)))[0][-1].argmax()),)
        edits += [edit.at(len(tokens) - 1) for edit in prompt.ongoing]
    return tokens[len(prompt.tokens) :]


def metric(name, clean, logits, prediction):
    probabilities, target = logits.double().softmax(-1), prediction.target
    if name == "prob":
        return float(probabilities[target])
    if name == "logit-diff":
        return float(logits[target] - logits[list(prediction.rivals)].mean())
    top = list({target, *clean.topk(10).indices.tolist()})
    return float(probabilities[target] / probabilities[top].sum())


def head_effects(model, case, effect, metrics):
    """A pass for each head. The frozen parts are overwritten with their clean outputs."""
    frozen = {"total": "nothing", "path": "heads", "direct": "heads and mlps"}[effect]
    tokens, anatomy = case.object.tokens, model.anatomy
    clean = forward(model, tokens)[0][-1]
    effects = {name: np.zeros((anatomy.layers, anatomy.heads)) for name in metrics}
    for layer, head in np.ndindex(anatomy.layers, anatomy.heads):
        edit = Edit(Site("z", layer), Source(case.counterfactual), head=head)
        patched = branch(model, Branch(tokens, (edit,)), frozen)[0][-1]
        for name in metrics:
            before, after = (metric(name, clean, run, case.object) for run in (clean, patched))
            effects[name][layer, head] = before - after
    return effects


def mean_loss(network, lessons):
    """Each lesson on its own, with transformers' loss."""
    total = 0
    for tokens, start in lessons:
        labels = torch.tensor([[-100] * start + list(tokens[start:])])
        loss = network(torch.tensor([tokens]), labels=labels, use_cache=False).loss
        total = total + loss * (len(tokens) - start)
    return total / sum(len(tokens) - start for tokens, start in lessons)


def masked_weights(model, mask, freeze_kv=False):
    """Which entries of each weight a mask covers, found from gradients and not from layouts.

    A head's output depends on its own query, key and value rows, and on no others.
    """
    network, anatomy = copy.deepcopy(model.network).requires_grad_(), model.anatomy
    twin, width = replace(model, network=network), anatomy.head_width
    covered = {
        name: torch.zeros_like(w, dtype=torch.bool) for name, w in network.named_parameters()
    }
    seen = forward(twin, tuple(range(5, 17)))[1]
    for layer, head in mask.heads:
        columns, block = slice(head * width, (head + 1) * width), f"{anatomy.blocks}.{layer}"
        output = seen[Site("z", layer)][:, columns].square().sum()
        for path in anatomy.qkv[:1] if freeze_kv else anatomy.qkv:
            name = f"{block}.{path}.weight"
            (gradient,) = torch.autograd.grad(
                output, network.get_parameter(name), retain_graph=True
            )
            covered[name] |= gradient != 0
        entries = covered[f"{block}.{anatomy.output}.weight"]
        (entries if anatomy.family == "gpt2" else entries.T)[columns] = True
    for layer in mask.mlps:
        for name in covered:
            if name.startswith(f"{anatomy.blocks}.{layer}.{anatomy.mlp}."):
                covered[name][...] = True
    return covered


def train_with_gradient_masks(model, lessons, covered, steps, lr):
    """Full-batch AdamW, clipped at 1. Returns the losses."""
    weights = dict(model.network.requires_grad_().named_parameters())
    optimizer, losses = torch.optim.AdamW(weights.values(), lr, weight_decay=0), []
    for _ in range(steps):
        loss = mean_loss(model.network, lessons)
        loss.backward()
        for name, weight in weights.items():
            weight.grad *= covered[name]
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
