#!/usr/bin/env bash
# Compiles the CUDA back end with CUDA 12.0, the oldest that a source build may use. It stops at PTX, for sm_75, for
# which its headers leave out much of bfloat16, and for sm_90.
set -euo pipefail
cd "$(dirname "$0")/.."

toolkit=.cache/cuda-12.0
scripts/conda-forge.sh "$PWD/$toolkit" bin/nvcc cuda-nvcc=12.0 gxx_linux-64=12

mkdir -p $toolkit/objects
# shellcheck disable=SC2016
find native/cuda \( -name '*.cu' -o -name '*.cpp' \) -print0 | xargs -0 -P "$(nproc)" -n 1 sh -c \
  '$CMAKE_CUDA_COMPILER_LAUNCHER "$0/bin/nvcc" -ccbin "$0/bin/x86_64-conda-linux-gnu-g++" -std=c++17 \
    -gencode arch=compute_75,code=compute_75 -gencode arch=compute_90,code=compute_90 \
    --expt-relaxed-constexpr -DWARPSTEP_WITH_CUDA -Inative -c "$1" -o "$0/objects/$(echo "$1" | tr / _).o"' $toolkit
