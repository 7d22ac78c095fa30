"""A run's progress in the terminal."""

from dataclasses import dataclass

from gpt import console
from gpt.model.size import flops_per_token
from gpt.optim.schedule import Schedule
from gpt.records.metrics import StepMetrics
from gpt.training.callbacks import Callback
from gpt.training.devices.world import World


@dataclass
class TerminalLogger(Callback):
    schedule: Schedule
    world: World
    show: console.Progress

    def log(self, metrics: list[StepMetrics]) -> None:
        last, steps = metrics[-1], self.schedule.steps
        words = [
            f"step {last.step:,}/{steps:,}",
            f"loss {last.loss:.4f}",
            f"{last.tokens_per_second:,.0f} tokens/s",
        ]
        flops = last.tokens_per_second * flops_per_token(self.schedule.model)
        mfu = self.world.device.mfu(flops / self.world.size)
        if mfu:
            words.append(f"MFU {mfu:.0%}")
        seconds_left = (steps - last.step) * last.seconds / last.step
        words.append(f"{console.duration(seconds_left)} left")
        self.show(last.step, "  ".join(words))
        if last.val_loss is not None:
            console.say(f"step {last.step:,}  validation loss {last.val_loss:.4f}")

    def during_evaluation(self, name: str, step: int, fraction_done: float) -> None:
        if fraction_done:
            where = f"step {step:,}/{self.schedule.steps:,}"
            self.show(step, f"{where}  measuring {name} loss: {fraction_done:.0%}")
