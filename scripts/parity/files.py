"""PyTorch's side of files.mts. It writes to the working directory."""

import torch
import torchvision
from safetensors.torch import save_file

from tolerances import identical


def save_resnet18():
    """Its weights as a user would save them, and in another file what they make of some images."""
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
        model(torch.randn(4, 3, 64, 64))  # This moves the running statistics.
        save_file(model.state_dict(), "resnet18.safetensors")
        images = torch.randn(2, 3, 61, 75)
        save_file({"images": images, "logits": model.double().eval()(images.double())}, "resnet18-results.safetensors")


def save_training_run(settings):
    """A ResNet-18 and its AdamW state after three steps, then a fourth step's batch and the weights that it leaves."""
    model = torchvision.models.resnet18(num_classes=10).double()
    rule = settings["adamW"]
    optimizer = torch.optim.AdamW(
        model.parameters(), rule["lr"], tuple(rule["betas"]), rule["eps"], rule["weightDecay"]
    )

    def step():
        batch = {"images": torch.randn(4, 3, 48, 48, dtype=torch.float64), "labels": torch.randint(10, (4,))}
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["images"]), batch["labels"]).backward()
        optimizer.step()
        return batch

    for _ in range(3):
        step()
    save_file(model.state_dict(), "run-before.safetensors")
    named = model.named_parameters()
    state = {f"{name}.{key}": value for name, parameter in named for key, value in optimizer.state[parameter].items()}
    save_file(state, "run-adamw.safetensors")
    save_file(step(), "run-batch.safetensors")
    save_file(model.state_dict(), "run-after.safetensors")


def safetensors(ours, settings):
    rows = torch.tensor(settings["rows"])
    samples = {name: (rows * (1 + 2j) if name == "complex64" else rows).to(getattr(torch, name)) for name in ours}
    save_file(samples, "samples.safetensors")
    save_resnet18()
    save_training_run(settings)
    return [identical(ours, name, sample) for name, sample in samples.items()]
