#!/usr/bin/env bash
# Make a fresh Ubuntu GPU machine ready to train. Safe to run again.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# torch.compile builds its kernels with a C compiler and Python's headers.
missing=()
for package in build-essential python3-dev curl; do
    [[ $(dpkg-query -W -f='${Status}' "$package" 2>/dev/null) == *'ok installed' ]] ||
        missing+=("$package")
done
if ((${#missing[@]})); then
    as_root apt-get update -qq
    # A new machine often holds the lock for a few minutes while it updates itself.
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq -o DPkg::Lock::Timeout=600 "${missing[@]}"
fi

if ! command -v uv >/dev/null; then
    [[ -x $HOME/.local/bin/uv ]] || curl -LsSf https://astral.sh/uv/install.sh | sh
    export PATH="$HOME/.local/bin:$PATH"
    echo "uv is in ~/.local/bin. Log in again, or add that folder to PATH, to use it."
fi

uv sync --compile-bytecode
uv run gptlab gpus
