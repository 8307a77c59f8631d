#!/usr/bin/env bash
# Installs what .ci/run needs on Debian or Ubuntu, beyond Node, npm and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
for package in g++ ccache cmake ninja-build git clang-format-19 shellcheck iproute2 procps; do
  [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
if ((${#missing[@]})); then
  as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}"
fi

scripts/conda-forge.sh "$PWD/.cache/tools" bin/ruff ruff=0.16 actionlint=1.7
scripts/conda-forge.sh "$PWD/.cache/nvrtc" lib/libnvrtc.so.12 cuda-nvrtc=12.9
for version in 20 22 24; do
  [[ $(node --version) == v$version.* ]] || scripts/conda-forge.sh "$PWD/.cache/node-$version" bin/node "nodejs=$version"
done
command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]] || scripts/prebuild/toolchain.sh "$PWD/.cache/toolchain"

npm ci --ignore-scripts --no-audit --no-fund --loglevel error
