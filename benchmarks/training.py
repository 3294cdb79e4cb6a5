"""One training step: tracetune's SSFT, gradient masking, and PEFT LoRA with as many parameters.

The peers have frozen weights and products in tracetune's precision, float32 updates and a fused
AdamW, and compute logits for the reply alone. `--attention` and `--micro` are theirs.
"""

import random
from functools import partial

import torch
from common import arguments, few_shot_block, load, load_peer, race

import tracetune as tt
from tracetune.data.prompts import Lesson
from tracetune.tuning.methods import attach, plan_tuning
from tracetune.tuning.slices import find_slices

QUESTION, REPLY, RATE = 20, 45, 5e-5


def make_job(model, options):
    """Lessons of equal length, so that no peer pads, and 32 random heads from any layer."""
    draw, anatomy = random.Random(0), model.anatomy
    block = few_shot_block(model, options.prefix) if options.prefix else ()
    own = [tuple(draw.sample(range(100, 20_000), QUESTION + REPLY)) for _ in range(options.batch)]
    layers = range(options.lowest_layer, anatomy.layers)
    heads = draw.sample([(layer, head) for layer in layers for head in range(anatomy.heads)], 32)
    mask = tt.Mask(tuple(heads), (anatomy.layers * 4 // 5,))
    return [Lesson(block + tokens, len(block) + QUESTION) for tokens in own], mask


def tracetune(options):
    model = load(options)
    recipe = tt.Recipe(epochs=1 + options.rounds, batch_size=options.batch, lr=RATE)
    steps = tt.Trainer(model, *make_job(model, options), recipe).steps()

    def step():
        metrics = next(steps)
        if metrics["train/step"] == recipe.epochs:
            steps.close()
        return metrics["train/loss"]

    return step


def gradient_masking(model, mask):
    """Only the matrices that hold a slice have gradients."""
    keep = {}
    for part in find_slices(model.network, model.anatomy, mask):
        layer = model.network.get_submodule(part.path).float()
        keep[layer.weight] = kept = torch.zeros_like(layer.weight.requires_grad_())
        by_output = kept if isinstance(layer, torch.nn.Linear) else kept.T
        (by_output if part.side == "outputs" else by_output.T)[list(part.index)] = 1
    return keep


def lora(model, mask):
    attach(model.network, plan_tuning(model.network, model.anatomy, mask, tt.Recipe(method="lora")))
    return {weight: None for weight in model.network.parameters() if weight.requires_grad}


def peer(method, options, compiled=False):
    model = load_peer(options, "fast")
    network, autocast = model.network, model.network.dtype == torch.bfloat16
    network.set_attn_implementation(options.attention)
    lessons, mask = make_job(model, options)
    keep = method(model, mask)
    optimizer = torch.optim.AdamW(keep, RATE, weight_decay=0, fused=True)
    ids = torch.tensor([lesson.tokens for lesson in lessons], device=model.device)
    reply = torch.arange(ids.shape[1] - 1, device=model.device)[-REPLY:]

    def mean_loss(rows):
        with torch.autocast(model.device.type, torch.bfloat16, autocast):
            # A slice of the positions is not contiguous, which makes the unembedding far slower.
            logits = network(rows[:, :-1], logits_to_keep=reply, use_cache=False).logits
        return cross_entropy(logits, rows[:, -REPLY:])

    def cross_entropy(logits, targets):
        return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    if compiled:  # whole blocks differ in which weights learn, and each would compile anew
        cross_entropy = torch.compile(cross_entropy, dynamic=False)
        for block in model.blocks:
            for name, part in block.named_children():
                if name != model.anatomy.attention:
                    part.compile(dynamic=False)

    def step():
        total = 0.0
        for rows in ids.split(options.micro):
            (loss := mean_loss(rows) * len(rows) / len(ids)).backward()
            total += loss.item()
        for weight, kept in keep.items():
            if kept is not None:
                weight.grad *= kept
        torch.nn.utils.clip_grad_norm_(keep, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


if __name__ == "__main__":
    options = arguments(__doc__, batch=32, micro=8, prefix=300, lowest_layer=0, attention="sdpa")
    contenders = {
        "tracetune": tracetune,
        "masking": partial(peer, gradient_masking),
        "lora": partial(peer, lora),
        "compiled": partial(peer, gradient_masking, compiled=True),
    }
    for name, timing in race(contenders, options).items():
        print(f"{name} has the losses {' '.join(f'{loss:.4f}' for loss in timing.results)}")
