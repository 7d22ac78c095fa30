#!/usr/bin/env bash
# Every CUDA check, then the benchmark. Offline, from a plain checkout: uv run benchmarks/gpu.sh
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python -m gpt gpus
python -m pytest -m cuda -q -n 0
python -m gpt bench 8xa100m40-base --vs transformers --sweep train.deterministic \
    --rounds 1 --seconds 5 "$@"
