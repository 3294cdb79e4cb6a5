"""What every kind of training shares: the schedule, checkpoints, SIGTERM and resuming."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator

from tracetune import ranks
from tracetune.errors import Preempted
from tracetune.progress import track
from tracetune.settings import Schedule
from tracetune.tuning.checkpoints import Checkpoints, deferred_stop

_DECAYS = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


class Loop(ABC):
    schedule: Schedule
    peak_rate: float
    total_steps: int
    checkpoints: Checkpoints | None
    step = 0

    @abstractmethod
    def _learn(self, step: int, rate: float) -> dict[str, float]:
        """Take a step, on a batch that depends on the seed and the step alone."""

    @property
    def done(self) -> bool:
        return self.step == self.total_steps

    def resume(self) -> int:
        """Go on from the newest checkpoint, if there is one, and return its step."""
        self.step = self.checkpoints.resume() if self.checkpoints else 0
        return self.step

    def steps(self) -> Generator[dict[str, float]]:
        """Train, yielding each step's metrics. SIGTERM or Ctrl-C saves, and raises Preempted."""
        with deferred_stop() as asked:
            remaining = range(self.step, self.total_steps)
            for step in track(remaining, "Training", len(remaining)):
                metrics = self._learn(step, rate := self._rate(step))
                self.step = step + 1
                yield {"train/step": self.step, "train/lr": rate, **metrics}
                stop, every = any(ranks.gather([asked.is_set()])), self.schedule.checkpoint_every
                if self.checkpoints and (stop or (every and self.step % every == 0)):
                    self.checkpoints.save(self.step)
                if stop:
                    raise Preempted(
                        f"Stopped after step {self.step}. Run the same command to resume."
                    )

    def train(self) -> list[float]:
        """Resume, run to the end, and return the losses."""
        self.resume()
        return [metrics["train/loss"] for metrics in self.steps()]

    def _rate(self, step: int) -> float:
        warmup, decay = self.schedule.warmup_steps, _DECAYS[self.schedule.schedule]
        if step < warmup:
            return self.peak_rate * (step + 1) / warmup
        return self.peak_rate * decay((step - warmup) / (self.total_steps - warmup))

    def _finite(self, value: float, what: str) -> float:
        if math.isfinite(value):
            return value
        kept = ""
        if self.checkpoints:
            self.checkpoints.discard(self.step)
            if good := [step for step in self.checkpoints.steps() if step < self.step]:
                kept = f" The last good state is in {self.checkpoints.folder}/step-{good[-1]}."
        raise FloatingPointError(
            f"The {what} is {value} at step {self.step + 1}. Lower --lr.{kept}"
        )
