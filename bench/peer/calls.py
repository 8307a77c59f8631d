"""bench/workloads/call.mts in PyTorch: one call of any op, alone or with its gradient."""

import functools
import re

import torch

from ops import create_ops

IMAGE_SIDE = 800
LONGEST_BOX_SIDE = 256


def is_tensor_spec(argument):
    return isinstance(argument, dict) and "shape" in argument


def replace_tensors(argument, replace):
    if is_tensor_spec(argument):
        return replace(argument)
    if isinstance(argument, list):
        return [replace_tensors(item, replace) for item in argument]
    if isinstance(argument, dict):
        return {name: replace_tensors(item, replace) for name, item in argument.items()}
    return argument


def bind(spec, device, create_tensor):
    """The call with its arguments built, and the tensors that take a gradient."""
    variables = []

    def create(tensor_spec):
        tensor = create_tensor(tensor_spec)
        if spec.get("gradient") and tensor.is_floating_point() and not tensor_spec.get("constant"):
            variables.append(tensor.requires_grad_())
        return tensor

    args = replace_tensors(spec["args"], create)
    options = args.pop() if isinstance(args[-1], dict) else {}
    keywords = {re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", name): item for name, item in options.items()}
    return functools.partial(create_ops(device)[spec["callee"]], *args, **keywords), variables


def random_values(shape, spec, device):
    dtype, values = getattr(torch, spec["dtype"]), spec.get("values")
    if values == "zeros":
        return torch.zeros(shape, dtype=dtype, device=device)
    if values == "boxes":
        corners, sides = torch.rand(2, *shape[:-1], 2, dtype=dtype, device=device)
        corners = corners * IMAGE_SIDE
        return torch.cat([corners, corners + (0.1 + 0.9 * sides) * LONGEST_BOX_SIDE], -1)
    if not dtype.is_floating_point:
        return torch.randint(spec.get("limit", 2), shape, dtype=dtype, device=device)
    if dtype.itemsize == 1:
        return torch.randn(shape, device=device).to(dtype)
    normal = torch.randn(shape, dtype=dtype, device=device)
    if values == "positive":
        return normal.square_().add_(0.5)
    return normal.softmax(-1) if values == "probabilities" else normal


def random_tensor(spec, device):
    shape = spec["shape"]
    order, padded = spec.get("order", range(len(shape))), spec.get("padded", shape)
    stored = random_values([padded[dim] for dim in order], spec, device)
    whole = stored.permute([order.index(dim) for dim in range(len(shape))])
    return whole[tuple(slice(extent) for extent in shape)].detach()


def call(spec, device):
    forward, variables = bind(spec, device, lambda tensor_spec: random_tensor(tensor_spec, device))
    if not spec.get("gradient"):
        return {"eager": torch.no_grad()(forward) if spec["callee"] == "SyncBatchNorm" else forward}
    upstream = torch.randn_like(forward())

    def both_passes():
        for variable in variables:
            variable.grad = None
        forward().backward(upstream)

    return {"eager": both_passes}
