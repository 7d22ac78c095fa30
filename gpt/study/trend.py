"""What becomes of an arm's difference as the model or the budget grows."""

from gpt.study.results import ArmResult, Trend

SIGNS: dict[str | None, int] = {
    "better": -1,
    "worse": 1,
    "diverged": 1,
    "equivalent": 0,
    "changed nothing": 0,
}


def trend(rungs: list[ArmResult]) -> Trend:
    """From the least compute to the most. It says only what verdicts and intervals bear out."""
    signs = [SIGNS.get(arm.verdict) for arm in rungs]
    if {-1, 1} <= set(signs):
        return "flips"
    *below, top = rungs
    effects = [arm for arm in below if SIGNS.get(arm.verdict)]
    if any(signs[-1] == 0 or _is_nearer_zero(top, arm) for arm in effects):
        return "fades"
    if signs[-1] and 0 in signs:
        return "appears"
    return "holds" if len(set(signs)) == 1 and None not in signs else "undecided"


def _is_nearer_zero(arm: ArmResult, other: ArmResult) -> bool:
    """An interval with no p-value is one on which the study passed no judgement."""
    if arm.p_value is None or not arm.interval or not other.interval:
        return False
    return max(map(abs, arm.interval)) < min(map(abs, other.interval))
