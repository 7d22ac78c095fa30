"""Tell a run that has diverged from one that has only had a spike."""

import math
import statistics
from collections import deque

from gpt.records.metrics import StepMetrics

# Levels of loss, as multiples of an untrained model's.
LEARNED, UNLEARNED, FAR_ABOVE = 0.85, 0.95, 1.5
FINAL_BAD_STEPS = 10


class DivergenceWatch:
    """A function of the metrics so far, so every rank agrees and resuming is only a replay."""

    def __init__(self, vocab_size: int, patience: int) -> None:
        self.guessing = math.log(vocab_size)
        self.patience = patience
        self.limit: float | None = None
        self.recent: deque[float] = deque(maxlen=5)
        self.bad_steps: deque[int] = deque()
        self.is_healthy = True
        self.diverged_at: int | None = None

    def observe(self, metrics: StepMetrics) -> None:
        loss = metrics.loss if math.isfinite(metrics.loss) else math.inf
        if self.limit is None:  # some inits start well above a uniform guess
            self.limit = FAR_ABOVE * max(self.guessing, loss)
        self.recent.append(loss)
        if len(self.recent) == 5 and statistics.median(self.recent) < LEARNED * self.guessing:
            self.limit = UNLEARNED * self.guessing

        self.is_healthy = loss < self.limit
        # A wild loss dips under the limit now and then, so a quarter of the steps may be good.
        while self.bad_steps and self.bad_steps[0] <= metrics.step - self.patience * 4 // 3:
            self.bad_steps.popleft()
        if not self.is_healthy or metrics.skipped:
            self.bad_steps.append(metrics.step)
            if len(self.bad_steps) >= self.patience:
                self.diverged_at = self.bad_steps[0]

    def conclude(self, last: StepMetrics) -> None:
        """At the last step there is no time left to recover."""
        broken = last.val_loss is not None and not math.isfinite(last.val_loss)
        if broken or (not self.is_healthy and len(self.bad_steps) >= FINAL_BAD_STEPS):
            self.diverged_at = self.bad_steps[0] if self.bad_steps else last.step
