"""Each kind of work at two sizes, on short and long prompts, with and without a shared prefix.

`floor` is the time of the matrix products that the work needs, at the speed of one large product.
"""

import random
from itertools import product

import torch
from common import alone, arguments, load, timed

import tracetune as tt
from tracetune.data.prompts import Lesson
from tracetune.interpret.cases import Case
from tracetune.model.linear import linear
from tracetune.model.tokens import Prediction

OWN, REPLY = 15, 16


def make_texts(options, length, shared, count):
    """`OWN` tokens of each follow a shared prefix, or else nothing is shared."""
    draw = random.Random(0)
    prefix = draw.choices(range(100, 20_000), k=length - OWN if shared else 0)
    return [
        (*prefix, *draw.choices(range(100, 20_000), k=length - len(prefix))) for _ in range(count)
    ]


def as_cases(model, texts):
    cases = [
        Case("", "pair", Prediction(text, 500, (600,)), (*text[:-2], 700, text[-1]))
        for text in texts
    ]
    return tt.Cases(cases, model.identity, {})


def heads(model, texts):
    tt.rank_heads(model, as_cases(model, texts), "total")
    return 1, 2 + (model.anatomy.layers + 1) * model.anatomy.heads / 2, 1


def lens(model, texts):
    tt.lens_curves(model, as_cases(model, texts), ["object"])
    return 1, 0, 3 * model.anatomy.layers


def answers(model, texts):
    list(tt.generate(tt.Engine(model), texts, REPLY))
    return 1, REPLY - 1, REPLY


def training(model, texts):
    anatomy = model.anatomy
    mask = tt.Mask(tuple((layer, 0) for layer in range(anatomy.layers)), (anatomy.layers - 1,))
    lessons = [Lesson(text, len(text) - 8) for text in texts]
    tt.Trainer(model, lessons, mask, tt.Recipe(epochs=1, batch_size=len(texts))).train()
    return 2, 0, 2 * 8


def measure(options, work, length, shared, count):
    """Each work returns its passes over the prompt, and its further tokens and logits for each."""
    model = load(options)
    anatomy, length = model.anatomy, min(length, model.anatomy.context - REPLY)
    tt.Trainer, tt.rank_heads, tt.lens_curves  # noqa: B018 (imported before the clock starts)
    texts = make_texts(options, length, shared, count)
    (passes, further, logits), seconds = timed(lambda: work(model, texts))

    weights = sum(p.numel() for n, p in model.blocks.named_parameters() if "lora" not in n)
    keys = 2 * anatomy.layers * anatomy.heads * anatomy.head_width
    prompts = (length - OWN) * (weights + keys * length / 2) * (1 if shared else count)
    own = count * (passes * OWN + further) * (weights + keys * length)
    unembedding = count * logits * model.network.get_output_embeddings().weight.numel()
    dtype = model.precision.fast if work in (answers, training) else model.precision.analysis
    return seconds, 2 * (passes * prompts + own + unembedding) / speed(model.device, dtype)


def speed(device, dtype):
    square = torch.randn(2048, 2048, device=device, dtype=dtype)
    return 2 * 2048**3 / min(timed(lambda: linear(square, square))[1] for _ in range(3))


if __name__ == "__main__":
    chosen = {"works": "heads lens answers training", "shapes": "short shared own"}
    options = arguments(__doc__, long=2000, count=4, **chosen)
    shapes = {
        "short": (OWN, False, options.count),
        "shared": (options.long, True, options.count),
        "own": (options.long, False, 1),
    }
    for name, shape in product(options.works.split(), options.shapes.split()):
        length, shared, count = shapes[shape]
        cells = []
        for size in (count, 10 * count):
            (seconds, floor), memory = alone(
                measure, options, globals()[name], length, shared, size
            )
            cells.append(
                f"{size:3}: {seconds:6.1f} s, {seconds / floor:4.1f} floors, {memory:4.1f} GB"
            )
        print(f"{name:9}{shape:7}", *cells, flush=True)
