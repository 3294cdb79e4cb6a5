"""A trace's hops against plain forward passes, and lens curves against TransformerLens."""

from copy import deepcopy

import numpy as np
import torch
from common import alone, arguments, load, load_peer, prefix_cache, timed, with_block_of

import tracetune as tt
from tracetune.data.answers import worked_reply
from tracetune.data.example import POSITIONS
from tracetune.data.prompts import Prompter
from tracetune.interpret.hop import Hopper
from tracetune.interpret.rationales import gold_cases


def make_questions(model, options):
    return with_block_of(
        options.prefix, model, tt.load_questions("countries", "train", limit=options.questions)
    )


@torch.no_grad()
def hops(options):
    """The seconds of each hop of some real traces, and of one forward pass of each text."""
    model, seconds, hop = load(options), [], Hopper.hop
    questions, tracer = make_questions(model, options), tt.Tracer(model)

    def timed_hop(*arguments):
        result, taken = timed(lambda: hop(*arguments))
        seconds.append(taken)
        return result

    Hopper.hop, passes = timed_hop, []
    for example in questions.examples[: options.traces]:
        tracer.question(example, shots=questions.shots)
        ids = torch.tensor(
            [Prompter(model, questions.shots).encode(example, worked_reply(example))]
        )
        passes.append(timed(lambda ids=ids: model.network(ids.to(model.device)))[1])
    return seconds, np.median(passes)


def tracetune(options, positions):
    model = load(options)
    cases = gold_cases(model, make_questions(model, options))
    curves, seconds = timed(lambda: tt.lens_curves(model, cases, positions))
    return curves.at["object"][: options.sample], seconds


@torch.no_grad()
def transformer_lens(options, positions):
    """After a cached prefix, it keeps and projects only what is read. A sample is scaled up."""
    from transformer_lens.model_bridge import TransformerBridge

    model = load_peer(options, "analysis")
    cases = gold_cases(model, make_questions(model, options))
    prefix = prefix_cache(model, [p.tokens for c in cases for n in positions if (p := c.at(n))])
    shared = prefix.get_seq_length()
    bridge = TransformerBridge.boot_transformers(
        options.model, hf_model=model.network, device=model.device, dtype=model.network.dtype
    )
    layers = range(model.anatomy.layers)
    names = [
        f"blocks.{at}.hook_{kind}"
        for kind in ("resid_post", "attn_out", "mlp_out")
        for at in layers
    ]

    def lens(case):
        found = {name: case.at(name) for name in positions if case.at(name)}
        text = max((prediction.tokens for prediction in found.values()), key=len)
        _, cache = bridge.run_with_cache(
            torch.tensor([text[shared:]]),
            names_filter=names,
            past_key_values=deepcopy(prefix),
            logits_to_keep=1,
        )
        at = [len(prediction.tokens) - 1 - shared for prediction in found.values()]
        rows = torch.stack([cache[name][0, at] for name in names])
        probabilities = bridge.unembed(bridge.ln_final(rows)).softmax(-1)
        return probabilities[:, list(found).index("object"), case.object.target].view(3, -1).cpu()

    values, seconds = timed(lambda: np.stack([lens(case) for case in cases[: options.sample]]))
    return values, seconds * len(cases) / options.sample


if __name__ == "__main__":
    options = arguments(__doc__, prefix=300, questions=200, sample=16, traces=6)
    (seconds, forward), _ = alone(hops, options)
    median, worst = np.quantile(seconds, [0.5, 1]) / forward
    print(f"a forward pass: {forward:.2f} s")
    print(f"{len(seconds)} hops: {median:.2f} passes at the median, {worst:.2f} at the most")
    for positions in (["object"], POSITIONS):
        (ours, seconds), _ = alone(tracetune, options, positions)
        (values, theirs), _ = alone(transformer_lens, options, positions)
        print(
            f"lens at {len(positions)}: {seconds:.0f} s, TransformerLens {theirs:.0f} s, "
            f"{theirs / seconds:.1f}×, error {abs(values - ours[..., 0]).max():.0e}"
        )
