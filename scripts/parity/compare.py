"""PyTorch's side of check.mts: compare.py DIRECTORY, with the name of a file of cases on each line of stdin.

PyTorch works on the CPU in float64, from the very inputs that warpstep had, so they may differ only by rounding.
"""

import collections
import json
import math
import os
import sys
import warnings
from pathlib import Path

import torch
import torchvision
from safetensors import safe_open

# The benchmarks' peer has each op in PyTorch.
sys.path.append(str(Path(__file__).resolve().parents[2] / "bench" / "peer"))

import any_op
import files
import kernels
import models
import ops

MISMATCHES_SHOWN = 3

COMPARISONS = {
    "safetensors": files.safetensors,
    "sigmoid": kernels.focal(ops.sigmoid_focal_loss),
    "softmax": kernels.focal(ops.softmax_focal_loss),
    "batch_norm": kernels.batch_norm,
    "adam": kernels.adam,
    "cast": kernels.cast,
    "call": any_op.call,
    "threw": any_op.threw,
    "transformer": models.transformer,
    "resnet": models.resnet,
    "retinanet": models.retinanet,
}


def read_cases(path):
    tensors = collections.defaultdict(dict)
    with safe_open(path, "pt") as file:
        for key in file.keys():
            index, name = key.split(".", 1)
            tensors[int(index)][name] = file.get_tensor(key)
        return [(case, tensors[index]) for index, case in enumerate(json.loads(file.metadata()["cases"]))]


def errors_of(case, tensors):
    """Prints the case's worst mismatches."""
    try:
        found = COMPARISONS[case["kind"]](tensors, case["settings"])
        errors = sorted(((math.inf if math.isnan(error) else error, name) for name, error in found), reverse=True)
    except Exception as error:
        print(f"MISMATCH {case['name']}: {type(error).__name__}: {str(error)[:300]}")
        return [math.inf]
    for error, name in errors[:MISMATCHES_SHOWN]:
        if error > 1:
            print(f"MISMATCH {case['name']}: {name} is off by {error:.3g} times what is allowed")
    return [error for error, _ in errors]


def main():
    os.chdir(sys.argv[1])
    sys.stdout.reconfigure(line_buffering=True)
    warnings.filterwarnings("ignore", "Casting complex values to real")
    print(f"PyTorch {torch.__version__}, torchvision {torchvision.__version__}")
    failed = False
    for line in sys.stdin:
        errors = collections.defaultdict(list)
        for case, tensors in read_cases(line.strip()):
            errors[case["kind"]] += errors_of(case, tensors)
        os.remove(line.strip())
        for kind, found in errors.items():
            wrong = sum(error > 1 for error in found)
            failed |= wrong > 0
            print(f"{kind:12} {len(found):4} tensors, {wrong} wrong; worst error {max(found):.2f} of what is allowed")
    return failed


if __name__ == "__main__":
    sys.exit(main())
