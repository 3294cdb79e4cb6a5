"""The total effect of every head: tracetune, TransformerLens, nnsight and a hand-written loop.

Each peer caches the shared prefix, runs the last token alone from the patched layer on, takes a
layer's heads as one batch, and computes only the logits that the metric needs.
"""

from copy import deepcopy
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from common import arguments, few_shot_block, load, load_peer, prefix_cache, race

import tracetune as tt

TOP = 10


def make_pairs(model, options):
    block = model.tokenizer.decode(few_shot_block(model, options.prefix) if options.prefix else [])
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


def tracetune(options, effect="total"):
    model = load(options)
    cases = tt.pair_cases(model, make_pairs(model, options))
    return lambda: tt.rank_heads(model, cases, effect).values


def with_heads_of(z, source, heads):
    """Row n of the batch takes head n from the source."""
    own = torch.eye(heads, dtype=torch.bool, device=z.device)[..., None]
    return source.view(heads, -1).where(own, z.reshape(heads, heads, -1)).view(z.shape)


class Loop:
    """Hooks on the stock model."""

    def __init__(self, model):
        self.model, self.heads = model, model.anatomy.heads
        self.outputs = [block.get_submodule(model.anatomy.output) for block in model.blocks]

    def read(self, tokens, cache):
        """At the last token: each layer's heads, each layer's input, and the normed output."""
        z, streams = [], []
        hooks = [
            module.register_forward_pre_hook(lambda _, args, to=to: to.append(args[0][0, -1]))
            for modules, to in ((self.outputs, z), (self.model.blocks, streams))
            for module in modules
        ]
        final = self.model.network.base_model(tokens, past_key_values=cache).last_hidden_state
        for hook in hooks:
            hook.remove()
        return z, streams, final[:, -1]

    def patch(self, layer, streams, source, cache):
        """The normed output, with each of the layer's heads patched in turn."""
        skipped = self.model.blocks[:layer]
        for block in skipped:
            block.forward = lambda *args, **kwargs: streams
        with self.outputs[layer].register_forward_pre_hook(
            lambda _, args: with_heads_of(args[0], source, self.heads)
        ):
            output = self.model.network.base_model(inputs_embeds=streams, past_key_values=cache)
        for block in skipped:
            del block.forward
        return output.last_hidden_state[:, -1]


class TransformerLens:
    def __init__(self, model):
        from transformer_lens.model_bridge import TransformerBridge

        network, self.heads, self.layers = model.network, model.anatomy.heads, len(model.blocks)
        self.bridge = TransformerBridge.boot_transformers(
            network.name_or_path, hf_model=network, device=model.device, dtype=network.dtype
        )

    def read(self, tokens, cache):
        z, streams = [], []
        hooks = [
            (lambda name, end=end: name.endswith(end), lambda x, hook, to=to: to.append(x[0, -1]))
            for end, to in (("hook_z", z), ("hook_resid_pre", streams))
        ]
        return z, streams, self._run(tokens, hooks, cache)

    def patch(self, layer, streams, source, cache):
        hook = f"blocks.{layer}.attn.hook_z", lambda z, hook: with_heads_of(z, source, self.heads)
        return self._run(streams, [hook], cache, start_at_layer=layer)

    def _run(self, inputs, hooks, cache, **start):
        with self.bridge.hooks(fwd_hooks=hooks):
            final = self.bridge(inputs, past_key_values=cache, stop_at_layer=self.layers, **start)
        return self.bridge.ln_final(final)[:, -1]


class NNsight:
    def __init__(self, model):
        import nnsight

        anatomy, self.heads = model.anatomy, model.anatomy.heads
        self.net = nnsight.NNsight(model.network.base_model)
        self.blocks = list(self.net.get(anatomy.blocks.partition(".")[2]))
        self.outputs = [block.get(anatomy.output) for block in self.blocks]

    def read(self, tokens, cache):
        z, streams = [], []
        with self.net.trace(tokens, past_key_values=cache):
            for block, output in zip(self.blocks, self.outputs, strict=True):
                streams.append(block.input[0, -1])
                z.append(output.input[0, -1])
            final = self.net.output.last_hidden_state[:, -1].save()
        return z, streams, final

    def patch(self, layer, streams, source, cache):
        with self.net.trace(inputs_embeds=streams, past_key_values=cache):
            for block in self.blocks[:layer]:
                block.skip(streams)
            self.outputs[layer].input = with_heads_of(self.outputs[layer].input, source, self.heads)
            final = self.net.output.last_hidden_state[:, -1].save()
        return final  # noqa: RET504 (the body of a trace cannot return)


def peer(kind, options):
    """The first `--sample` pairs are timed, and scaled up."""
    model = load_peer(options, "analysis")
    cases = tt.pair_cases(model, make_pairs(model, options)).cases
    texts = [text for case in cases for text in (case.object.tokens, case.counterfactual)]
    prefix, heads = prefix_cache(model, texts), model.anatomy.heads
    unembedding, tool = model.network.get_output_embeddings().weight, kind(model)

    def effects(case):
        def read(tokens, cache):
            own = torch.tensor([tokens[cache.get_seq_length() :]], device=model.device)
            return tool.read(own, cache)

        sources, *_ = read(case.counterfactual, deepcopy(prefix))
        _, streams, clean = read(case.object.tokens, cache := deepcopy(prefix))
        top = (clean[0] @ unembedding.T).topk(TOP).indices.tolist()
        rows = unembedding[[case.object.target, *(t for t in top if t != case.object.target)]]
        cache.crop(-1)
        cache.batch_repeat_interleave(heads)
        finals, length = [clean], len(case.object.tokens)
        for layer, (stream, source) in enumerate(zip(streams, sources, strict=True)):
            finals.append(tool.patch(layer, stream.repeat(heads, 1, 1), source, cache))
            for grown in [own for own in cache.layers if own.get_seq_length() == length]:
                grown.crop(-1)
        shares = (torch.cat(finals) @ rows.T).softmax(-1)[:, 0]
        return (shares[0] - shares[1:]).view(-1, heads).cpu().numpy()

    @torch.inference_mode()
    def work():
        return np.stack([effects(case) for case in cases[: options.sample]])

    work.scale = len(cases) / options.sample
    return work


if __name__ == "__main__":
    options = arguments(__doc__, pairs=16, prefix=280, sample=2)
    peers = {kind.__name__: partial(peer, kind) for kind in (Loop, TransformerLens, NNsight)}
    timings = race({"tracetune": tracetune, **peers}, options)
    ours = timings.pop("tracetune").results[0][: options.sample]
    for name, timing in timings.items():
        print(f"{name} differs by at most {abs(timing.results[0] - ours).max():.0e}")
