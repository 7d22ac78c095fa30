#!/usr/bin/env bash
# Check and time the main job's path on this machine's GPUs, offline: uv run benchmarks/gpu.sh
# Name checks to run only those. All output is added to gpu-results.txt, or to $RESULTS.
set -uo pipefail
results=$(realpath "${RESULTS:-gpu-results.txt}")
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

config=8xa100m40-rmsnorm-4-pytorch-rmsnorm
gpus=$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

gptlab() { timeout --foreground 15m python -m gpt "$@"; }

on_all_gpus() {
    timeout --foreground 15m \
        python -m torch.distributed.run --standalone --nproc_per_node="$gpus" -m gpt "$@"
}

check_machine() {
    nvidia-smi
    nvidia-smi topo -m
    python -c 'import sys, torch; print("Python", sys.version, "torch", torch.__version__)'
    gptlab gpus
}

# 100 steps with a stop and a resume. Bytes need no download; the model keeps its full vocabulary.
check_train() {
    local job=(
        train "$config" "$scratch" --run-dir "$scratch/run" --set train.compile=true
        --set data.dataset=builtin-bytes --set data.tokenizer=bytes --set model.vocab_size=50257
        --set data.validation=null --set data.test=null --set data.max_epochs=10
        --set train.tokens=9830400
    )
    on_all_gpus "${job[@]}" --stop-after 50 && on_all_gpus "${job[@]}"
}

check_peer() { on_all_gpus bench "$config" --vs transformers --rounds 1 --seconds 5; }

check_microbatch() {
    gptlab bench "$config" --sweep train.microbatch_size=12,24,32,48 --rounds 1 --seconds 5
}

check_deterministic() {
    on_all_gpus bench "$config" --sweep train.deterministic --rounds 1 --seconds 5
}

check_tests() { timeout --foreground 15m python -m pytest -m cuda -q -n 0; }

all=(machine train peer microbatch deterministic tests)
(($#)) || set -- "${all[@]}"
for name; do
    if ! declare -F "check_$name" >/dev/null; then
        echo "Error: there is no check named $name. Choose from: ${all[*]}." >&2
        exit 2
    fi
done

{
    echo "# $(date -u '+%F %R') UTC, $gpus ranks"
    summary=() status=0
    for name; do
        printf '\n## %s\n\n' "$name"
        SECONDS=0 verdict=passed
        "check_$name" || verdict=FAILED status=1
        summary+=("$name: $verdict in $SECONDS s")
    done
    printf '%s\n' "" "## Summary" "" "${summary[@]}" ""
    exit "$status"
} 2>&1 | tee -a "$results"
