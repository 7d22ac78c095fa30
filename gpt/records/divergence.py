"""Tell a run that has diverged from one that has only had a spike, or has met harder text.

A step is bad if its loss is over a limit or its gradient is not finite. A run has diverged once
it has had `patience` bad steps close together, and their losses are not coming back down.
"""

import math
import statistics
from collections import deque

from gpt.config import Config
from gpt.records.metrics import StepMetrics

# Levels of loss, as multiples of an untrained model's.
LEARNED = 0.85  # below this, the model has learned something
UNLEARNED = 0.95  # the limit once it has learned something
FAR_ABOVE = 1.5  # the limit until then
HOPELESS = 5  # no text is hard enough to explain this
# Bad steps are coming back if the loss of their last third is below this times their first third's.
COMING_BACK = 0.98
FINAL_BAD_STEPS = 3


class DivergenceWatch:
    """It depends only on the metrics so far, so all ranks agree and it has no state to save."""

    def __init__(self, vocab_size: int, patience: int) -> None:
        self.guessing = math.log(vocab_size)
        self.untrained = self.guessing
        self.patience = patience
        self.limit: float | None = None
        self.recent: deque[float] = deque(maxlen=5)
        self.bad_steps: deque[StepMetrics] = deque()
        self.bad_since: int | None = None
        self.best_validation: float | None = None
        self.is_healthy = True
        self.diverged_at: int | None = None

    def replay(self, history: list[StepMetrics]) -> None:
        """Catch up when a run resumes. Whether it has diverged is left to the next step."""
        for metrics in history:
            self.observe(metrics)
        self.diverged_at = None

    def observe(self, metrics: StepMetrics) -> None:
        loss = metrics.loss if math.isfinite(metrics.loss) else math.inf
        if self.limit is None:  # some inits start well above a uniform guess
            self.untrained = max(self.guessing, loss if loss < math.inf else 0)
            self.limit = FAR_ABOVE * self.untrained
        self.recent.append(loss)
        if len(self.recent) == 5 and statistics.median(self.recent) < LEARNED * self.guessing:
            self.untrained = self.guessing
            self.limit = UNLEARNED * self.guessing

        self.is_healthy = loss < self.limit
        # A wild loss dips under the limit now and then, so a quarter of the steps may be good.
        while self.bad_steps and self.bad_steps[0].step <= metrics.step - self.patience * 4 // 3:
            self.bad_steps.popleft()
        if not self.bad_steps:
            self.bad_since = None
        self.diverged_at = None
        if not self.is_healthy or metrics.skipped:
            self.bad_steps.append(metrics)
            self.bad_since = self.bad_since or metrics.step
            if len(self.bad_steps) >= self.patience and not self._is_coming_back():
                self.diverged_at = self.bad_since
        if metrics.val_loss is not None:
            self.observe_validation(metrics.val_loss)

    @property
    def may_be_the_text(self) -> bool:
        """Whether hard text could explain the bad steps, so that validation must decide."""
        return bool(self.bad_steps) and not self.is_hopeless(statistics.median(self._bad_losses()))

    def is_hopeless(self, loss: float) -> bool:
        return not loss < HOPELESS * self.untrained

    def observe_validation(self, loss: float) -> None:
        is_improving = self.best_validation is not None and loss < self.best_validation
        if is_improving or (self.best_validation is None and not self.is_hopeless(loss)):
            self.best_validation = loss
        if self.may_be_the_text and (is_improving or loss < UNLEARNED * self.guessing):
            self.bad_steps.clear()
            self.bad_since = self.diverged_at = None

    def conclude(self, step: int, held_out_loss: float) -> None:
        """At the last step there is no time left to recover, so the held-out loss decides."""
        is_lost = (
            not self.is_healthy
            and len(self.bad_steps) >= FINAL_BAD_STEPS
            and held_out_loss >= (self.limit or 0)
            and not self._is_coming_back()
        )
        if is_lost or self.is_hopeless(held_out_loss):
            self.diverged_at = self.bad_since or step

    def _bad_losses(self) -> list[float]:
        return [math.inf if step.skipped else step.loss for step in self.bad_steps]

    def _is_coming_back(self) -> bool:
        losses = self._bad_losses()
        third = max(1, len(losses) // 3)
        return statistics.median(losses[-third:]) < COMING_BACK * statistics.median(losses[:third])


def blown_up_since(history: list[StepMetrics], config: Config) -> int | None:
    """The first bad step, if the metrics end in bad steps, even fewer than `patience` of them."""
    watch = DivergenceWatch(config.model.vocab_size, config.train.divergence_patience)
    for metrics in history:
        watch.observe(metrics)
    if watch.limit is None:
        return None
    last = history[-1]
    # A step's own loss is from before its update, so only the validation loss sees the last one.
    if last.val_loss is not None and not last.val_loss < FAR_ABOVE * watch.untrained:
        return watch.bad_since or last.step
    is_wild = not watch.is_healthy or statistics.median(watch.recent) >= watch.limit
    return watch.bad_since if is_wild else watch.diverged_at
