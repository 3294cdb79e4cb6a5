"""The total effect of every head: tracetune, TransformerLens, and a hand-tuned loop."""

import copy
import random
from itertools import pairwise

import numpy as np
import torch
from common import alone, arguments, few_shot_block, load, timed

import tracetune as tt

TOP = 10


def make_pairs(model, options):
    block = model.tokenizer.decode(few_shot_block(model, options.prefix), skip_special_tokens=False)
    examples = tt.load_questions("countries", "train").examples
    capitals = sorted({(e.subject, e.object) for e in examples if "capital" in e.rationale})
    return [
        tt.Pair(
            f"{block}\nThe capital of {country} is",
            f"{block}\nThe capital of {other} is",
            f" {capital}",
            f" {foil}",
        )
        for (country, capital), (other, foil) in pairwise(capitals[: options.pairs + 1])
    ]


def peer_inputs(model, options):
    for case in tt.pair_cases(model, make_pairs(model, options)).cases:
        texts = (case.object.tokens, case.counterfactual)
        yield *(torch.tensor([text], device=model.device) for text in texts), case.object.target


def top_share(clean_logits, target):
    tokens = [target, *(t for t in clean_logits.topk(TOP).indices.tolist() if t != target)]
    return lambda logits: logits[..., tokens].float().softmax(-1)[..., 0]


def tracetune(options, effect="total"):
    model = load(options)
    pairs = make_pairs(model, options)
    return timed(lambda: tt.rank_heads(model, tt.pair_cases(model, pairs), effect).values)


@torch.no_grad()
def transformer_lens(options):
    """A pass for each head. A sample of heads on the first pair is timed, and scaled up."""
    from transformer_lens.model_bridge import TransformerBridge

    model = load(options)
    prompt, counterfactual, target = next(peer_inputs(model, options))
    layers, heads = model.anatomy.layers, model.anatomy.heads
    bridge = TransformerBridge.boot_transformers(
        options.model, hf_model=model.network, device=model.device, dtype=model.network.dtype
    )
    _, cache = bridge.run_with_cache(counterfactual, names_filter=lambda name: "hook_z" in name)
    clean = bridge(prompt)[0, -1]
    metric = top_share(clean, target)

    def effect(layer, head):
        name = f"blocks.{layer}.attn.hook_z"

        def patch(z, hook):
            z[0, -1, head] = cache[name][0, -1, head]
            return z

        logits = bridge.run_with_hooks(prompt, fwd_hooks=[(name, patch)])[0, -1]
        return float(metric(clean) - metric(logits))

    sample = [
        divmod(i, heads) for i in random.Random(0).sample(range(layers * heads), options.sample)
    ]
    values, seconds = timed(lambda: {head: effect(*head) for head in sample})
    return values, seconds / len(sample) * layers * heads * options.pairs


@torch.no_grad()
def hand_tuned(options):
    """The few-shot block is cached once for all pairs, and a layer's heads run as one batch."""
    model = load(options)
    network, anatomy = model.network, model.anatomy
    outputs = [block.get_submodule(anatomy.output) for block in model.blocks]
    inputs, diagonal = list(peer_inputs(model, options)), torch.arange(anatomy.heads)
    shared = options.prefix - 5

    def sweep(block_cache, prompt, counterfactual, target):
        sources = []
        hooks = [
            o.register_forward_pre_hook(lambda _, z: sources.append(z[0][0, -1])) for o in outputs
        ]
        network.base_model(counterfactual[:, shared:], past_key_values=copy.deepcopy(block_cache))
        for hook in hooks:
            hook.remove()
        cache = copy.deepcopy(block_cache)
        clean = network(prompt[:, shared:], past_key_values=cache, logits_to_keep=1).logits[0, -1]
        metric, effects = top_share(clean, target), []
        cache.crop(-1)
        cache.batch_repeat_interleave(anatomy.heads)
        for output, source in zip(outputs, sources, strict=True):

            def patch(_, z, source=source):
                z = z[0].clone()
                by_head = z.view(anatomy.heads, anatomy.heads, -1)
                by_head[diagonal, diagonal] = source.view(anatomy.heads, -1)
                return z

            with output.register_forward_pre_hook(patch):
                last = prompt[:, -1:].expand(anatomy.heads, -1)
                effects.append(
                    metric(clean) - metric(network(last, past_key_values=cache).logits[:, -1])
                )
            cache.crop(-1)
        return torch.stack(effects).cpu().numpy()

    def everything():
        cache = network.base_model(inputs[0][0][:, :shared], use_cache=True).past_key_values
        return np.stack([sweep(cache, *pair) for pair in inputs])

    return timed(everything)


if __name__ == "__main__":
    options = arguments(__doc__, pairs=16, prefix=280, sample=12)
    (ours, seconds), memory = alone(tracetune, options)
    print(f"tracetune, total: {seconds:.1f} s, {memory:.1f} GB")
    for effect in ("path", "direct"):
        (_, other), memory = alone(tracetune, options, effect)
        print(f"tracetune, {effect}: {other:.1f} s, {memory:.1f} GB")
    (values, theirs), memory = alone(hand_tuned, options)
    error = abs(values - ours).max()
    print(
        f"hand-tuned: {theirs:.1f} s, {theirs / seconds:.1f}×, {memory:.1f} GB, error {error:.0e}"
    )
    (values, theirs), memory = alone(transformer_lens, options)
    error = max(abs(value - ours[0][head]) for head, value in values.items())
    print(f"TransformerLens: {theirs:.0f} s, {theirs / seconds:.0f}×, error {error:.0e}")
