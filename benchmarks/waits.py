"""How long each command and function takes: python benchmarks/waits.py [NAME ...]

Each is timed once, in a new process, on a small input and on a large one. Most of the large ones
use OpenAI's GPT-2 and the text of Debian's dict-gcide. Later rows use what earlier ones made.
"""

import gzip
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gpt.data.tokenizer import GPT2_REPO
from gpt.inference.loading import locate

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
STUDY = """\
base: quickstart
set:
  train.tokens: {tokens}
  data: {{validation: {{tokens: 4096}}, test: {{start: 5000, tokens: 4096}}}}
seeds: [1, 2]
baseline: layernorm
arms: {{layernorm: {{}}, rmsnorm: {{model.norm_type: pytorch_rmsnorm}}}}
"""
WORDS = "--set data.dataset=large --set data.validation.tokens=2048"
SLICES = {"data.validation.tokens": 2048, "data.test.start": 5000, "data.test.tokens": 2048}
DEEP = "--set model.n_layers=120 --set model.context_length=1024 --set model.n_heads=8"

# For each row, its small and its large case. One that starts with `gpt.` is Python.
CASES = {
    "--help": ("--help",),
    "configs": ("configs", "configs 8xa100m40-speedrun"),
    "prepare": ("prepare small.txt --out data/small", "prepare large.txt --out data/large"),
    "convert": (
        "convert --train small.bin --validation held-out.bin --out data/small-bin",
        "convert --train large.bin --validation held-out.bin --out data/large-bin",
    ),
    "train --dry-run": (
        "train quickstart data --dry-run",
        "train 8xa100m40-base data --dry-run --set model.n_layers=120",
    ),
    "train --stop-after 0": (
        "train quickstart data --stop-after 0 --run-dir runs/start",
        f"train quickstart data --stop-after 0 --run-dir runs/deep {DEEP}",
    ),
    "train": ("train quickstart data", f"train cpu-small data --set train.tokens=2e5 {WORDS}"),
    "study --dry-run": (
        "study small.yaml data --dry-run",
        "study 8xa100m40-rmsnorm data --dry-run",
    ),
    "study": ("study small.yaml data --parallel 2", "study large.yaml data --parallel 2"),
    "eval": (
        "eval runs/quickstart data/builtin-bytes",
        f"eval {GPT2_REPO} data/large --tokens 8192",
    ),
    "sample": ("sample runs/quickstart", f"sample {GPT2_REPO} --prompt The --temperature 0"),
    "export": ("export runs/quickstart --out small", f"export {GPT2_REPO} --out large"),
    "export --gguf": (
        "export runs/quickstart --out small.gguf",
        f"export {GPT2_REPO} --out large.gguf",
    ),
    "report": ("report runs/quickstart", "report studies/small studies/large runs/quickstart"),
    "bench": ("bench quickstart --rounds 1", "bench cpu-small --rounds 1"),
    "gpt.load": ("gpt.load('runs/quickstart')", "gpt.load('large')"),
    "gpt.evaluate": (
        "gpt.evaluate('runs/quickstart', 'data/builtin-bytes')",
        "gpt.evaluate('large', 'data/large', tokens=8192)",
    ),
    "gpt.train": (
        f"gpt.train('quickstart', 'data', run_dir='runs/a', overrides={SLICES}, stop_after=20)",
        f"gpt.train('cpu-small', 'data', run_dir='runs/b', overrides={SLICES}, stop_after=20)",
    ),
    "gpt.run_study": (
        "gpt.run_study('small.yaml', 'data', out='studies/again', parallel=2)",
        "gpt.run_study('large.yaml', 'data', parallel=2)",  # which is finished by now
    ),
}


def write_inputs() -> None:
    text = gzip.decompress(DICTIONARY.read_bytes()).decode("latin-1")
    Path("small.txt").write_text(text[:400_000], "utf-8")
    Path("large.txt").write_text(text, "utf-8")
    rng = np.random.default_rng(0)
    for name, count in (("held-out", 10**5), ("small", 10**6), ("large", 2 * 10**8)):
        rng.integers(50_257, size=count, dtype=np.uint16).tofile(f"{name}.bin")
    Path("small.yaml").write_text(STUDY.format(tokens=10_240))
    Path("large.yaml").write_text(STUDY.format(tokens=204_800))
    locate(GPT2_REPO)  # so that no row times its download


def seconds(case: str) -> float:
    is_python = case.startswith("gpt.")
    arguments = ["-c", f"import gpt; {case}"] if is_python else ["-m", "gpt", *shlex.split(case)]
    started = time.perf_counter()
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{case} failed:\n{result.stderr}")
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs()
        for name in sys.argv[1:] or CASES:
            times = [f"{seconds(case):.1f}" for case in CASES[name]]
            print(f"| `{name}` | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
