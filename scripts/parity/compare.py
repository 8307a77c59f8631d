"""PyTorch's side of check.mts: compare.py WARPSTEP_FILE FILE_TO_WRITE.

PyTorch works on the CPU in float64, from the very inputs that warpstep had, so they may differ only by rounding.
Each comparison yields (tensor name, error as a fraction of what is allowed).
"""

import collections
import json
import math
import sys
import warnings

import torch
import torch.nn.functional as F
import torchvision
from safetensors import safe_open
from safetensors.torch import save_file

# Enough for a long sum, or for exp to magnify the rounding of an argument near 50.
ROUNDINGS = 256


def close(ours, name, expected, terms=0):
    """Allows one step of the stored dtype, plus the arithmetic's error. `terms` is the size of whatever cancels."""
    actual, expected = ours[name], expected.detach()
    if actual.shape != expected.shape:
        return name, math.inf
    stored = torch.finfo(actual.dtype)
    exact_unit = torch.finfo(torch.float64).eps / 2
    unit = exact_unit if actual.dtype == torch.float64 else torch.finfo(torch.float32).eps / 2
    size = expected.abs()
    # PyTorch's own float64 formulas cancel, as in 1 - p.
    arithmetic = ROUNDINGS * (unit * (size + terms) + exact_unit * size.max())
    allowed = stored.eps * size.clamp(min=stored.smallest_normal) + arithmetic
    return name, ((actual.double() - expected).abs() / allowed).nan_to_num(math.inf).max().item()


def close_to_largest(ours, expected):
    """For results of a few terms that may cancel, none larger than the largest result."""
    return [close(ours, name, tensor, tensor.detach().abs().max()) for name, tensor in expected.items()]


def identical(ours, name, expected):
    """Bit for bit, except that any NaN equals any other."""

    def bits(tensor):
        if tensor.is_floating_point():
            tensor = tensor.double().masked_fill(tensor.double().isnan(), math.nan)
        return tensor.flatten().view(torch.uint8)

    actual = ours[name]
    alike = actual.dtype == expected.dtype and actual.shape == expected.shape
    return name, 0 if alike and torch.equal(bits(actual), bits(expected)) else math.inf


def leaf(tensor):
    return tensor.to(torch.float64, copy=True).requires_grad_()


def focal(unreduced):
    def compare(ours, settings):
        logits = leaf(ours["logits"])
        loss = unreduced(logits, ours["labels"].long(), settings["alpha"], settings["gamma"])
        if settings["reduction"] != "none":
            # warpstep's mean is over rows, where torchvision's is over elements.
            loss = loss.sum() / (len(logits) if settings["reduction"] == "mean" else 1)
        loss.sum().backward()
        return [close(ours, "loss", loss), close(ours, "grad", logits.grad)]

    return compare


def sigmoid_loss(logits, labels, alpha, gamma):
    targets = labels[:, None] == torch.arange(logits.shape[1])
    return torchvision.ops.sigmoid_focal_loss(logits, targets.double(), alpha, gamma)


def softmax_loss(logits, labels, alpha, gamma):
    cross_entropy = F.cross_entropy(logits, labels, reduction="none")
    return alpha * (-torch.expm1(-cross_entropy)) ** gamma * cross_entropy


def batch_norm(ours, settings):
    x = leaf(ours["x"])
    layer = (torch.nn.BatchNorm2d if x.dim() == 4 else torch.nn.BatchNorm1d)(x.shape[1], dtype=torch.float64)
    layer.load_state_dict({"weight": ours["weight"], "bias": ours["bias"]}, strict=False)
    activation = F.relu if settings.get("relu") else torch.nn.Identity()
    output = activation(layer(x))
    output.backward(ours["dy"].double())
    expected = {
        "output": output,
        "dx": x.grad,
        "running_mean": layer.running_mean,
        "running_var": layer.running_var,
        "evaluated": activation(layer.eval()(x)),
    }
    yield from close_to_largest(ours, expected)
    # A sum's error follows the size of its terms, not of its result.
    terms = ours["dy"].double().abs().transpose(0, 1).flatten(1).sum(1)
    yield close(ours, "dweight", layer.weight.grad, terms)
    yield close(ours, "dbias", layer.bias.grad, terms)
    yield identical(ours, "num_batches_tracked", layer.num_batches_tracked)


def adam(ours, settings):
    values = [leaf(ours[f"initial.{i}"]) for i in range(settings["count"])]
    optimizer = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}[settings["variant"]](
        values, settings["lr"], tuple(settings["betas"]), settings["eps"], settings["weightDecay"]
    )
    for step in range(settings["steps"]):
        for i, value in enumerate(values):
            value.grad = ours[f"grad.{step}.{i}"].double() / settings["lossScale"]
        if "maxGradNorm" in settings:
            torch.nn.utils.clip_grad_norm_(values, settings["maxGradNorm"])
        optimizer.step()
    for i, value in enumerate(values):
        expected = {f"state.{i}.{key}": optimizer.state[value][key] for key in ("exp_avg", "exp_avg_sq")}
        expected[f"value.{i}"] = value
        if ours[f"value.{i}"].element_size() == 2:
            expected[f"state.{i}.master"] = value
        yield from close_to_largest(ours, expected)


def cast(ours, _settings):
    return [identical(ours, name, ours["source"].to(getattr(torch, name))) for name in ours if name != "source"]


def safetensors(ours, settings):
    rows = torch.tensor(settings["rows"])
    samples = {name: (rows * (1 + 2j) if name == "complex64" else rows).to(getattr(torch, name)) for name in ours}
    save_file(samples, sys.argv[2])
    return [identical(ours, name, sample) for name, sample in samples.items()]


COMPARISONS = {
    "safetensors": safetensors,
    "sigmoid": focal(sigmoid_loss),
    "softmax": focal(softmax_loss),
    "batch_norm": batch_norm,
    "adam": adam,
    "cast": cast,
}


def main():
    warnings.filterwarnings("ignore", "Casting complex values to real")
    tensors = collections.defaultdict(dict)
    with safe_open(sys.argv[1], "pt") as file:
        cases = json.loads(file.metadata()["cases"])
        for key in file.keys():
            index, name = key.split("/")
            tensors[int(index)][name] = file.get_tensor(key)

    errors = {kind: [] for kind in COMPARISONS}
    for index, case in enumerate(cases):
        for name, error in COMPARISONS[case["kind"]](tensors[index], case["settings"]):
            errors[case["kind"]].append(error)
            if error > 1:
                print(f"MISMATCH {case['name']}: {name} is off by {error:.3g} times what is allowed")

    print(f"PyTorch {torch.__version__}, torchvision {torchvision.__version__}")
    for kind, found in errors.items():
        wrong = sum(error > 1 for error in found)
        print(f"{kind:12} {len(found):4} tensors, {wrong} wrong; worst error {max(found):.2f} of what is allowed")
    return any(error > 1 for found in errors.values() for error in found)


if __name__ == "__main__":
    sys.exit(main())
