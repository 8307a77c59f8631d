#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer's memcheck and racecheck. It needs a GPU, NCCL and a built checkout.
set -euo pipefail
cd "$(dirname "$0")/../.."

for tool in memcheck racecheck; do
  # Only warpstep's kernels; and asking whether an event has passed is not an error.
  sanitize=(compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no --kernel-name kns=warpstep)
  "${sanitize[@]}" node scripts/compute-sanitizer/one-rank.mjs
  "${sanitize[@]}" --target-processes all node dist/cli/main.js run --nproc 2 --share-gpu scripts/compute-sanitizer/two-ranks.mjs
done
