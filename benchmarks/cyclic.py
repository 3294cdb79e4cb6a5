"""The layer × position sweep and the subspace search: tracetune, and TransformerLens.

No small model answers these prompts, so all are used, and the two are compared on what they say.
"""

import random
from dataclasses import replace

import numpy as np
import torch
from common import alone, arguments, load, load_peer, timed

import tracetune as tt
from tracetune.cyclic.das import Search, Streams, learn_bases
from tracetune.cyclic.interchange import draw_pairs, expected, patched_answers


def make_job(options, model=None):
    """Offsets of one digit, so that the prompts are equally long and the peer need not pad."""
    task = replace(tt.load_task("months"), offsets=9)
    problems = tt.pose(model or load(options), task, tt.CycleOptions(style=options.style))
    usable = [p for p in problems.all if len(p.tokens) == len(problems.all[1].tokens)]
    return problems, draw_pairs(usable, options.pairs)


def peer_job(options):
    from transformer_lens.model_bridge import TransformerBridge

    problems, pairs = make_job(options, model := load_peer(options, "analysis"))
    bridge = TransformerBridge.boot_transformers(
        options.model, hf_model=model.network, device=model.device, dtype=model.network.dtype
    ).eval()
    bases, sources = (
        torch.tensor([p.tokens for p in side]).to(model.device) for side in zip(*pairs, strict=True)
    )
    return problems, pairs, bridge, bases, sources


def last_logits(bridge, tokens, **hooks):
    """Only the last token gets logits, as in tracetune."""
    return bridge.run_with_hooks(tokens, logits_to_keep=1, **hooks)[:, -1]


def tracetune_sweep(options):
    problems, pairs = make_job(options)
    return timed(lambda: patched_answers(problems, pairs))


@torch.no_grad()
def hooks_sweep(options):
    """All the pairs are one batch. A sample of the layers and positions is timed, and scaled up."""
    problems, pairs, bridge, bases, sources = peer_job(options)
    layers = range(problems.engine.model.anatomy.layers)
    names = ["blocks.0.hook_resid_pre", *(f"blocks.{at}.hook_resid_post" for at in layers)]
    (_, cache), caching = timed(
        lambda: bridge.run_with_cache(sources, names_filter=names, logits_to_keep=1)
    )
    numbers = {tokens[0]: number for number, tokens in problems.answers.items()}

    def said(place, depth):
        at = pairs[0][0].positions[place]

        def patch(rows, hook):
            rows[:, at] = cache[names[depth]][:, at]
            return rows

        tops = last_logits(bridge, bases, fwd_hooks=[(names[depth], patch)]).argmax(-1).tolist()
        return [numbers.get(token, np.nan) for token in tops]

    cells = [(place, depth) for place in range(3) for depth in range(len(names))]
    answers, seconds = timed(
        lambda: {c: said(*c) for c in random.Random(0).sample(cells, options.sample)}
    )
    return answers, caching + seconds / options.sample * len(cells)


@torch.no_grad()
def fit_of(problems, pairs, basis):
    """The loss on the pairs, and the IIA among the twelve months."""
    streams = Streams.of(problems, problems.all, problems.engine.model.anatomy.layers // 2)
    edits = streams.within("mlp", pairs, basis.to(streams.rows["mlp"]))
    table = problems.probabilities(
        [base.edited(e) for (base, _), e in zip(pairs, edits, strict=True)]
    )
    wanted = torch.tensor([expected(problems.task, "output", *pair) - 1 for pair in pairs])
    return float(-table[range(len(pairs)), wanted].log().mean()), float(
        (table.argmax(1) == wanted).float().mean()
    )


def tracetune_search(options):
    problems, pairs = make_job(options)
    settings = tt.SearchOptions(epochs=options.epochs, lr=options.lr)

    def search():
        used = list({problem for pair in pairs for problem in pair})
        streams = Streams.of(problems, used, problems.engine.model.anatomy.layers // 2)
        return learn_bases(problems, streams, [Search("output", "mlp", 8)], pairs, settings)

    (basis,), seconds = timed(search)
    return seconds, *fit_of(problems, pairs, basis)


def fit_das(options):
    from transformer_lens.tools.analysis.interchange import fit_das

    problems, pairs, bridge, bases, sources = peer_job(options)
    targets = [problems.answers[expected(problems.task, "output", *pair)][0] for pair in pairs]
    last = torch.full((len(pairs),), bases.shape[1] - 1)
    result, seconds = timed(
        lambda: fit_das(
            bridge,
            f"blocks.{problems.engine.model.anatomy.layers // 2}.hook_resid_post",
            bases,
            sources,
            torch.tensor(targets),
            lambda tokens: bridge(tokens, logits_to_keep=1)[:, -1],
            **{"rank": 8, "base_positions": last, "source_positions": last},
            **{"epochs": options.epochs, "batch_size": 16, "lr": options.lr},
        )
    )
    return seconds, *fit_of(make_job(options)[0], pairs, result.basis)


if __name__ == "__main__":
    options = arguments(__doc__, style="chat", pairs=64, sample=4, epochs=8, lr=1e-2)
    (ours, seconds), _ = alone(tracetune_sweep, options)
    (answers, theirs), _ = alone(hooks_sweep, options)
    same = all(
        np.array_equal(ours[:, *cell], said, equal_nan=True) for cell, said in answers.items()
    )
    print(f"sweep: {seconds:.0f} s, hooks {theirs:.0f} s, {theirs / seconds:.1f}×, same: {same}")
    ours = None
    for contender in (tracetune_search, fit_das):
        (seconds, loss, iia), _ = alone(contender, options)
        ours = ours or seconds
        print(
            f"{contender.__name__}: {seconds:.1f} s, {seconds / ours:.1f}×,",
            f"{loss=:.3f} {iia=:.2f}",
        )
