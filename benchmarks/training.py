"""One training step: tracetune's SSFT, gradient masking, and PEFT LoRA in the Trainer."""

import random
import tempfile
import time

import torch
from common import alone, arguments, few_shot_block, load, timed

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


def as_rows(lessons):
    return [
        {"input_ids": list(tokens), "labels": [-100] * start + list(tokens[start:])}
        for tokens, start in lessons
    ]


def tracetune(options):
    model = load(options)
    recipe = tt.Recipe(
        epochs=options.steps, batch_size=options.batch, micro_batch_size=options.micro
    )
    steps = tt.Trainer(model, *make_job(model, options), recipe).steps()
    return [timed(lambda: next(steps)["train/loss"]) for _ in range(options.steps)]


def gradient_masking(options):
    """Only the matrices that hold a slice have gradients, and only the reply gets logits."""
    model = load(options)
    lessons, mask = make_job(model, options)
    keep = {}
    for part in find_slices(model.network, model.anatomy, mask):
        weight = model.network.get_submodule(part.path).weight.requires_grad_()
        keep[weight] = torch.zeros_like(weight)
        (keep[weight] if part.side == "outputs" else keep[weight].T)[list(part.index)] = 1
    optimizer = torch.optim.AdamW(keep, RATE, weight_decay=0, fused=True)
    ids = torch.tensor([lesson.tokens for lesson in lessons], device=model.device)

    def step():
        total = 0.0
        for rows in ids.split(options.micro):
            logits = model.network(rows[:, :-1], logits_to_keep=REPLY, use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(
                logits.float().flatten(0, 1), rows[:, -REPLY:].flatten()
            )
            (loss * len(rows) / len(ids)).backward()
            total += loss.item() * len(rows) / len(ids)
        for weight, kept in keep.items():
            weight.grad *= kept
        torch.nn.utils.clip_grad_norm_(keep, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return [timed(step) for _ in range(options.steps)]


def lora_trainer(options):
    """With as many parameters as the mask."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    model = load(options)
    lessons, mask = make_job(model, options)
    tuning = plan_tuning(model.network, model.anatomy, mask, tt.Recipe(method="lora"))
    seconds = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.began)

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            per_device_train_batch_size=options.micro,
            gradient_accumulation_steps=options.batch // options.micro,
            max_steps=options.steps,
            bf16=model.network.dtype == torch.bfloat16,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        lora = attach(model.network, tuning)
        Trainer(lora, settings, train_dataset=as_rows(lessons), callbacks=[Clock()]).train()
    return [(float("nan"), step) for step in seconds]


if __name__ == "__main__":
    options = arguments(__doc__, batch=32, micro=16, prefix=300, steps=3, lowest_layer=0)
    ours = None
    for contender in (tracetune, gradient_masking, lora_trainer):
        steps, memory = alone(contender, options)
        losses, times = zip(*steps, strict=True)
        seconds = min(times)
        ours = ours or seconds
        print(
            f"{contender.__name__}: {seconds:.1f} s, {seconds / ours:.2f}×, {memory:.1f} GB, "
            f"losses {' '.join(f'{loss:.5f}' for loss in losses)}"
        )
