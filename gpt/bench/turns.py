"""Let rows alternate in short turns, so that a machine's drift falls on all of them alike."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gpt.bench.timing import Start, StepTimer, Turn
from gpt.config import Config
from gpt.console import say
from gpt.errors import RankLostError, UserError
from gpt.parts.code import Code
from gpt.training.devices.failures import OutOfMemoryError

TURN_SECONDS = 0.5
MIN_TURNS = 6
MAX_HEAT = 5  # rows whose weights and optimizers are in memory at once


@dataclass(eq=False)
class Case:
    config: Config
    settings: list[str]
    code: Code = field(default_factory=Code)
    peer: str | None = None
    """`transformers`, or nanoGPT's folder. None is gptlab."""
    peers: list["Case"] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    turns: dict[tuple[int, int], Turn] = field(default_factory=dict)
    """By heat and pass. Turns with the same key were taken within moments of each other."""
    error: str | None = None

    @property
    def name(self) -> str:
        return {None: "gptlab", "transformers": "transformers"}.get(self.peer, "nanoGPT")


def heats(ours: list[Case]) -> list[list[Case]]:
    """Groups that alternate. Each of our rows meets its own peers."""
    groups: list[list[Case]] = [[]]
    for case in ours:
        if len({*groups[-1], case, *case.peers}) > MAX_HEAT:
            groups.append([])
        groups[-1] += [row for row in (case, *case.peers) if row not in groups[-1]]
    return groups


def run_heat(cases: list[Case], heat: int, seconds: float, trace: Path | None) -> None:
    """Time each row for `seconds` or more, in fresh processes. The first one writes the `trace`."""
    timers: dict[Case, StepTimer] = {}
    step_seconds: dict[Case, float] = {}
    with ExitStack() as stack:
        for case in (case for case in cases if not case.error):
            if os.environ.get("RANK", "0") == "0":
                say(" ".join(["Starting", case.name, *case.settings]))
            timer = StepTimer(
                case.config, case.code, case.peer, trace if case is cases[0] else None
            )
            timers[case] = stack.enter_context(closing(timer))
            with _noting_failure(case):
                case.starts.append(timer.start())
                step_seconds[case] = timer.turn(1).step_seconds

        if not step_seconds:
            return

        length = min(TURN_SECONDS, seconds / MIN_TURNS)
        passes = max(MIN_TURNS, round(seconds / max(length, min(step_seconds.values()))))
        for number in range(passes):
            order = [case for case in timers if not case.error]
            for case in reversed(order) if number % 2 else order:
                with _noting_failure(case):
                    steps = max(1, round(length / step_seconds[case]))
                    case.turns[heat, number] = timers[case].turn(steps)


@contextmanager
def _noting_failure(case: Case) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not case.peer and not isinstance(error, OutOfMemoryError | RankLostError):
            raise
        case.error = str(error)
