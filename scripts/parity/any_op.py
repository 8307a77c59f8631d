"""PyTorch's side of calls.mts."""

import itertools
import math

import torch

from calls import bind
from tolerances import close

# A 16-bit gradient is made from results that were rounded when the forward pass stored them.
STORED_ROUNDINGS = 2


def agree(ours, name, expected, roundings=0):
    if not ours[name].is_floating_point():
        return name, 0 if torch.equal(ours[name].long(), expected.long()) else math.inf
    expected = expected.detach().double()
    largest = expected.abs().max()
    return close(ours, name, expected, largest, roundings * torch.finfo(ours[name].dtype).eps * largest)


def call(ours, spec):
    inputs = (ours[f"input.{i}"] for i in itertools.count())

    def next_input(_spec):
        tensor = next(inputs)
        return tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else tensor

    forward, variables = bind(spec, "cpu", next_input)
    outputs = forward()
    for i, output in enumerate(outputs if isinstance(outputs, tuple) else [outputs]):
        yield agree(ours, f"output.{i}", output)
    if spec["gradient"]:
        outputs.backward(ours["upstream"].to(outputs.dtype) if "upstream" in ours else None)
        for i, variable in enumerate(variables):
            yield agree(ours, f"grad.{i}", variable.grad, STORED_ROUNDINGS)


def threw(_ours, settings):
    raise RuntimeError(f"warpstep threw {settings['message']}")
