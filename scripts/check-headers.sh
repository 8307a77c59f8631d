#!/usr/bin/env bash
# Checks the declarations in native/cuda/libraries against NVIDIA's own headers. It needs nvcc, and micromamba the first
# time. Nothing is run: a wrong constant, layout or signature is a compile error.
set -euo pipefail
cd "$(dirname "$0")/.."

headers=$PWD/.cache/nvidia-headers
if [[ ! -d $headers ]]; then
  # NCCL's header comes only with its library. 2.26 is the oldest version that warpstep takes, and a small one.
  rm -rf "$headers.partial"
  scripts/conda-forge.sh "$headers.partial" include --no-deps libcublas-dev=12 libcudnn-dev=9 cuda-nvrtc-dev=12 nccl=2.26
  mkdir "$headers.partial/headers"
  find "$headers.partial"/{include,targets} -name '*.h' -exec cp --dereference {} "$headers.partial/headers" \;
  mv "$headers.partial/headers" "$headers"
  rm -rf "$headers.partial"
fi

nvcc=$(PATH=$PATH:/usr/local/cuda/bin:$PWD/.cache/toolchain/bin command -v nvcc)
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

for library in Blas Cudnn Nccl Nvrtc; do
  ours=native/cuda/libraries/${library,,}.h
  check=scripts/check-headers/${library,,}.cpp
  # Enumerators, and constants named kLikeThis.
  while read -r name; do
    grep -qw "$name" "$check" || { echo "$ours: $name has no check in $check" >&2 && exit 1; }
  done < <(grep -v '^ *//' "$ours" | grep -oP '\b(k[A-Z]\w*|[A-Z]\w*(?= = \d))' | sort -u)
  # Every function that the loader binds is checked, without a list to keep. One is a local, which cudnn.cpp checks.
  {
    echo "#include \"$check\""
    sed -nE "s/^ *library\.bind\((\w+), \"(\w+)\"\);/SAME_CALL($library::\1, \2);/p" "$ours" |
      grep -vF "::getCudartVersion," | sort -u
  } >"$work/all.cpp"
  "$nvcc" -std=c++17 -Wno-deprecated-gpu-targets -Xcompiler -Wno-deprecated-declarations -I "$headers" -I . -I native \
    --compile "$work/all.cpp" -o "$work/all.o"
  echo "$library: $(grep -c SAME_CALL "$work/all.cpp") functions and $(grep -c '^SAME' "$check") other declarations agree"
done
