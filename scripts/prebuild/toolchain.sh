#!/bin/sh
# Installs the release toolchain from conda-forge into the given folder, unless it is there already.
# CUDA 12 runs on drivers from 525, and the sysroot sets the oldest glibc.
set -eu
if [ ! -e "$1/bin/patchelf" ] && ! command -v micromamba >/dev/null; then
  echo "warpstep: a prebuild needs CUDA 12.9. Install micromamba, which fetches it, or set WARPSTEP_TOOLCHAIN." >&2
  exit 1
fi
"$(dirname "$0")/../conda-forge.sh" "$1" bin/patchelf \
  cuda-nvcc=12.9 cuda-nvtx-dev cuda-cuobjdump gxx_linux-64=13 sysroot_linux-64=2.28 patchelf
