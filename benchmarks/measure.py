"""What the scripts in this folder share."""

import subprocess
import sys
import time

# A child inherits its parent's peak memory, so the command runs under a small go-between.
GO_BETWEEN = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def gptlab(*args: object) -> tuple[float, float]:
    """Run a command. Returns its seconds and its peak resident MiB, as Linux counts them."""
    command = [sys.executable, "-c", GO_BETWEEN, sys.executable, "-m", "gpt", *map(str, args)]
    started = time.perf_counter()
    peak = float(subprocess.check_output(command))
    return time.perf_counter() - started, peak
