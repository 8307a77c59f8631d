"""Each comparison gives (tensor name, error as a fraction of what is allowed)."""

import math

import torch

# Enough for a long sum, or for exp to magnify the rounding of an argument near 50.
ROUNDINGS = 256


def close(ours, name, expected, terms=0, slack=0):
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
    allowed = stored.eps * size.clamp(min=stored.smallest_normal) + arithmetic + slack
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
