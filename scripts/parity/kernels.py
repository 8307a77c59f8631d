"""PyTorch's side of kernels.mts."""

import torch
import torch.nn.functional as F

from tolerances import close, close_to_largest, identical, leaf


def focal(loss_op):
    def compare(ours, settings):
        logits = leaf(ours["logits"])
        loss = loss_op(logits, ours["labels"], settings["gamma"], settings["alpha"], settings["reduction"])
        loss.sum().backward()
        return [close(ours, "loss", loss), close(ours, "grad", logits.grad)]

    return compare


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
