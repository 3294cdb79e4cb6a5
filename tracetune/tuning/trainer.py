"""The training loop, the same for every method and on any number of processes."""

import math
import random
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from transformers.utils.logging import disable_progress_bar

from tracetune import ranks
from tracetune.data.example import Questions
from tracetune.data.prompts import Lesson, Prompter
from tracetune.engine.check import check_model
from tracetune.errors import InputError
from tracetune.journal import close_journal
from tracetune.model.device import (
    free_memory,
    is_crowded,
    keeping_freed_memory,
    release_freed_memory,
    used_memory,
)
from tracetune.model.model import Model
from tracetune.model.sharding import is_sharded
from tracetune.model.tokens import shared_length
from tracetune.model.upcasting import compute_in_float32
from tracetune.progress import say
from tracetune.settings import DEFAULT_RATES, Recipe
from tracetune.stored import write_stored
from tracetune.tuning.adapter import RECORD, continue_from, read_record
from tracetune.tuning.anchor import Anchor
from tracetune.tuning.backends import DeepSpeed, Plain, uses_deepspeed
from tracetune.tuning.checkpoints import Checkpoints
from tracetune.tuning.footprint import estimate_footprint
from tracetune.tuning.loop import Loop
from tracetune.tuning.loss import SummedLoss
from tracetune.tuning.mask import Mask, name_heads
from tracetune.tuning.methods import attach, plan_tuning

_CPU_ACTIVATIONS = 5 * 2**28
"""About so many bytes for a pass and its prefix."""


class Trainer(Loop):
    """Tunes `model` in place."""

    def __init__(
        self,
        model: Model,
        data: Questions | Sequence[Lesson],
        mask: Mask | None = None,
        recipe: Recipe | None = None,
        *,
        checkpoints: str | Path | None = None,
        start_from: str | Path | None = None,
    ) -> None:
        """`start_from` is an adapter of the same method and mask, to train further."""
        self.model, self.recipe = model, recipe or Recipe()
        if model.tuned_parameters:
            raise InputError("This model is already tuned. Load it afresh, and use `start_from`.")
        if mask:
            mask.require_fit(model)
        self.notes: list[str] = []
        if isinstance(data, Questions):
            if bare := sum(not example.rationale for example in data.examples):
                self.notes.append(
                    f"{bare} questions have no rationale, and teach the answer alone."
                )
            data = list(map(Prompter(model, data.shots).lesson, data.examples))
        self.lessons = data
        model.require_room(max(len(lesson.tokens) for lesson in data) - 1)
        self.total_steps = self.recipe.epochs * math.ceil(len(data) / self.recipe.batch_size)
        self.schedule, self.peak_rate = (
            self.recipe,
            self.recipe.lr or DEFAULT_RATES[self.recipe.method],
        )

        network, self.dtype = model.network, model.precision.fast
        self.tuning = plan_tuning(network, model.anatomy, mask, self.recipe)
        unread = [tokens[: start - 1] for tokens, start in data]
        self._prefix = unread[0][: shared_length(*unread)]
        # ZeRO expects each backward pass to retrace its own forward pass.
        self._keeps_prefix = not uses_deepspeed() and not model.anatomy.headless
        self.micro_batch_size = self.recipe.micro_batch_size or self._what_fits()
        sharded = is_sharded(network)
        self.notes += self._describe(sharded)
        torch.manual_seed(self.recipe.seed)
        close_journal()
        self.adapter = attach(network, self.tuning, float32=not uses_deepspeed())
        model.tuned_parameters = self.tuning.parameters
        if start_from is not None:
            self._start_from(Path(start_from))

        self._loss = SummedLoss(model, self.recipe.gradient_checkpointing)
        backend = DeepSpeed if uses_deepspeed() else Plain
        self.backend = backend(self._loss, self.recipe, self.dtype)
        if model.precision.analysis == torch.float32:
            compute_in_float32(network)
        self.checkpoints = Checkpoints(Path(checkpoints), self.backend) if checkpoints else None
        if sharded:  # it could not run until DeepSpeed had wrapped it
            check_model(model)
        self.anchor = Anchor(model, self.recipe) if self.recipe.drift_penalty else None

    def steps(self) -> Generator[dict[str, float]]:
        with keeping_freed_memory(self.model.device), closing(super().steps()) as steps:
            for metrics in steps:
                if is_crowded():  # the gaps in the heap grow from step to step
                    release_freed_memory()
                yield metrics

    def save(self, folder: str | Path) -> None:
        """Write a stock PEFT adapter, or after `sft` a whole model. All processes call this."""
        weights = {}
        for name, parameter in (self.adapter or self.model.network).named_parameters():
            if self.adapter is None or ".lora_" in name:
                whole = self.backend.whole(parameter)
                if ranks.is_main():
                    weights[name] = whole.float().cpu()
        if not ranks.is_main():
            return
        if self.adapter is None:
            disable_progress_bar()
            self.model.network.save_pretrained(folder, state_dict=weights)
            self.model.tokenizer.save_pretrained(folder)
        else:
            self.adapter.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
            Path(folder, "README.md").unlink(missing_ok=True)  # PEFT's blank model card
        if self.tuning.mask:
            self.tuning.mask.save(Path(folder, "mask.json"))
        about = {"model": asdict(self.model.identity), "parameters": self.tuning.parameters}
        write_stored(Path(folder, RECORD), {"method": self.recipe.method, **about})

    def _describe(self, sharded: bool) -> Iterator[str]:
        yield (
            f"Tuning {self.tuning.parameters:,} parameters on {len(self.lessons)} questions "
            f"for {self.total_steps} steps."
        )
        bystanders = self.tuning.mask and self.tuning.mask.bystanders(self.model.anatomy)
        if bystanders and not self.recipe.freeze_kv:
            yield f"Heads {name_heads(bystanders)} share the tuned keys and values."
        if sharded:
            yield "The model loaded in shards."

    def _start_from(self, folder: Path) -> None:
        record = read_record(folder)
        self.model.require_same(record.model if record else None, f"The adapter {folder}")
        if self.adapter is None or (record and record.whole):
            raise InputError(
                "Full fine-tuning starts from a whole model. Give its folder as --model."
            )
        continue_from(self.adapter, folder)

    def _what_fits(self) -> int:
        model, checkpointing = self.model, self.recipe.gradient_checkpointing
        cost = estimate_footprint(
            model.network, model.anatomy, self.tuning, self.dtype, checkpointing
        )
        prefix = len(self._prefix)
        each = max(cost.activations(len(t) - prefix, len(t) - start) for t, start in self.lessons)
        sharing = 1 if model.device.type == "cuda" else ranks.count()
        optimizer = cost.optimizer // (ranks.count() if uses_deepspeed() else 1)
        room = (free_memory(model.device) // sharing - optimizer) // 2 - cost.activations(prefix, 0)
        fits = room // each
        if model.device.type == "cpu":  # a larger pass is slower, once it has repaid the prefix
            rows = min(max(_CPU_ACTIVATIONS // cost.per_token - prefix, 256), 1024)
            rows = rows if self._keeps_prefix else max(rows, 8 * prefix)
            fits = min(fits, round(rows / fmean(len(t) - prefix for t, _ in self.lessons)))
        return min(ranks.gather([max(1, fits)]))

    def _batch(self, step: int) -> list[Lesson]:
        """It depends on the seed and the step alone, so a resumed run sees the same batches."""
        epoch, index = divmod(step, self.total_steps // self.recipe.epochs)
        order = random.Random(f"{self.recipe.seed} {epoch}").sample(self.lessons, len(self.lessons))
        return order[index * self.recipe.batch_size :][: self.recipe.batch_size]

    def _learn(self, step: int, rate: float) -> dict[str, float]:
        batch = self._batch(step)
        while True:
            try:
                return self._learn_from(batch, rate)
            except torch.OutOfMemoryError:
                # Other processes would be left waiting in the middle of a pass.
                if ranks.count() > 1 or min(self.micro_batch_size, len(batch)) == 1:
                    raise
            self.backend.optimizer.zero_grad()
            self.micro_batch_size = min(self.micro_batch_size, len(batch)) // 2
            say(f"Memory ran out. Going on with {self.micro_batch_size} questions a pass.")

    def _learn_from(self, batch: list[Lesson], rate: float) -> dict[str, float]:
        began, processes = time.perf_counter(), ranks.count()
        targets = sum(len(tokens) - start for tokens, start in batch)
        passes = math.ceil(len(batch) / processes / self.micro_batch_size)
        self.backend.set_rate(rate)
        prefix = self._prefix if passes > 1 and self._keeps_prefix else ()
        penalty = partial(self.anchor.penalty, step=self.step) if self.anchor else None
        loss, self._loss.prefix = 0.0, None
        for index in range(passes):
            share = batch[index * processes + ranks.index() :: passes * processes]
            last = index == passes - 1
            with self.backend.micro_batch(last):
                # A process with no share must still take part in the pass, so it adds nothing.
                # The processes' gradients are averaged, and all of them have the same penalty.
                weight = bool(share) * processes / targets
                part, total = self.backend.loss(share or batch[:1], weight, prefix, last, penalty)
                loss += self._finite(sum(ranks.gather([part.item()])) / processes, "loss")
                self.backend.accelerator.backward(total)
        norm = self._finite(self.backend.step(), "gradient")
        seconds = time.perf_counter() - began
        return {
            "train/loss": loss,
            "train/grad_norm": norm,
            "train/tokens_per_second": sum(len(tokens) for tokens, _ in batch) / seconds,
            "train/memory_gb": used_memory(self.model.device) / 1e9,
        }
