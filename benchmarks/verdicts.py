"""Error rates, power and runs of whole studies, by seeded simulation."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.simulation import simulate

STUDIES = 20_000
DESIGNS = {"16": str(list(range(1, 17))), "3 to 20": "{min: 3, max: 20}"}
FIVE_RATES = "grid: {train.learning_rate: [1e-3, 2e-3, 4e-3, 8e-3, 16e-3]}"
# The arms' true differences, further keys, and what a rate loses by being half the best.
CASES: dict[str, tuple[list[float], str, float]] = {
    "0": ([0], "", 0),
    "0.024": ([0.024], "", 0),
    "0.05": ([0.05], "", 0),
    "0.2": ([0.2], "", 0),
    "0, 0, 0, 0": ([0, 0, 0, 0], "", 0),
    "0, 0.05, 0.1, 0.3": ([0, 0.05, 0.1, 0.3], "", 0),
    "0, 0, 0, 0, with five equal rates": ([0, 0, 0, 0], FIVE_RATES, 0),
    "0, 0.05, with the best rate at the edge": ([0, 0.05], FIVE_RATES, 0.05),
}

if __name__ == "__main__":
    print("| True differences | Seeds | False findings | Coverage | Power | Runs |")
    for name, (effects, more, curvature) in CASES.items():
        for seeds, text in DESIGNS.items():
            tally = simulate(effects, f"seeds: {text}\n{more}", STUDIES, curvature=curvature)
            power = next((f"{p:.0%}" for p, effect in zip(tally.found, effects) if effect), "")
            figures = f"{tally.false_findings:.1%} | {tally.coverage:.1%} | {power}"
            print(f"| {name} | {seeds} | {figures} | {tally.runs:.0f} |", flush=True)
