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

# A script cannot change its caller's PATH, so uv is linked into a folder that is on it already.
link_uv() {
    local folder
    folder=$(grep -m 1 '/local/bin/\?$' <<<"${PATH//:/$'\n'}") &&
        as_root ln -sf "$uv_home/uv" "$folder/uv"
}

uv_home=$HOME/.local/bin
if ! command -v uv >/dev/null && [[ ! -x $uv_home/uv ]]; then
    curl -LsSf https://astral.sh/uv/install.sh | UV_INSTALL_DIR=$uv_home sh
fi
if ! command -v uv >/dev/null && ! link_uv; then
    export PATH="$uv_home:$PATH"
    # Last, where it will be read.
    trap 'echo "uv is not on your PATH yet. Run: export PATH=\"$uv_home:\$PATH\"" >&2' EXIT
fi

uv sync --compile-bytecode
uv run gptlab gpus
