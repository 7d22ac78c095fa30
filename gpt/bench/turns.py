"""Time the rows in short alternating turns, so that drift in the machine's speed affects all."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gpt.bench.timing import Start, StepTimer, Turn
from gpt.config import Config
from gpt.console import is_rank_zero, say
from gpt.errors import RankLostError, UserError
from gpt.parts.code import Code
from gpt.training.devices.failures import OutOfMemoryError

TURN_SECONDS = 0.5
MIN_TURNS = 6
MAX_GROUP = 5  # rows whose weights and optimizers are in memory at once


@dataclass(eq=False)
class Case:
    """One row of the table: what to time, and its timings so far."""

    config: Config
    settings: list[str]
    code: Code = field(default_factory=Code)
    peer: str | None = None
    """`transformers`, or nanoGPT's folder. None is gptlab."""
    peers: list["Case"] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    turns: dict[tuple[int, int], Turn] = field(default_factory=dict)
    """By group and pass. Turns with the same key were taken within moments of each other."""
    error: str | None = None

    @property
    def name(self) -> str:
        return {None: "gptlab", "transformers": "transformers"}.get(self.peer, "nanoGPT")


def group_cases(ours: list[Case]) -> list[list[Case]]:
    """Split the rows into groups that are timed together. A row's peers are in its group."""
    groups: list[list[Case]] = [[]]
    for case in ours:
        if len({*groups[-1], case, *case.peers}) > MAX_GROUP:
            groups.append([])
        groups[-1] += [row for row in (case, *case.peers) if row not in groups[-1]]
    return groups


def time_group(cases: list[Case], group: int, seconds: float, trace: Path | None) -> None:
    """Time each row for `seconds` or more, in fresh processes. The first one writes the `trace`."""
    timers: dict[Case, StepTimer] = {}
    step_seconds: dict[Case, float] = {}
    with ExitStack() as stack:
        for case in cases:
            if case.error:
                continue
            if is_rank_zero():
                say(" ".join(["Starting", case.name, *case.settings]))
            own_trace = trace if case is cases[0] else None
            timer = StepTimer(case.config, case.code, case.peer, own_trace)
            timers[case] = stack.enter_context(closing(timer))
            with _noting_failure(case):
                case.starts.append(timer.start())
                step_seconds[case] = timer.turn(1).step_seconds

        if not step_seconds:
            return

        turn_seconds = min(TURN_SECONDS, seconds / MIN_TURNS)
        shortest_turn = max(turn_seconds, min(step_seconds.values()))
        for number in range(max(MIN_TURNS, round(seconds / shortest_turn))):
            order = [case for case in timers if not case.error]
            if number % 2:
                order.reverse()
            for case in order:
                steps = max(1, round(turn_seconds / step_seconds[case]))
                with _noting_failure(case):
                    case.turns[group, number] = timers[case].turn(steps)


@contextmanager
def _noting_failure(case: Case) -> Iterator[None]:
    """A peer that fails, or a row that runs out of memory, does not end the benchmark."""
    try:
        yield
    except UserError as error:
        if not case.peer and not isinstance(error, OutOfMemoryError | RankLostError):
            raise
        case.error = str(error)
