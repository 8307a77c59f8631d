"""The workloads of bench/workloads in PyTorch. Each takes a spec and gives its variants: {name: one call}."""

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

ALPHA = 0.25
EPS = 1e-5
MOMENTUM = 0.1


def dtype_of(name):
    return getattr(torch, name)


def compiled(function):
    # Every function that torch.func wraps shares one code object, and so one limit.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, dynamic=False, fullgraph=True)


def fused_adamw(parameters, device, weight_decay, lr=1e-3):
    return torch.optim.AdamW(parameters, lr=lr, weight_decay=weight_decay, fused=True, capturable=device != "cpu")


def grad_scaler(device):
    scaler = torch.amp.GradScaler(torch.device(device).type)
    scaler.scale(torch.ones((), device=device))  # It makes its state on first use.
    return scaler


def adam(spec, device):
    masters = [0.02 * torch.randn(size, device=device) for size in spec["sizes"]]
    for master in masters:
        master.grad = 1e-3 * torch.randn_like(master)
    optimizer = fused_adamw(masters, device, weight_decay=0.01)
    if not spec.get("mixed"):
        return {"fused": optimizer.step}

    scaler = grad_scaler(device)
    wide_grads = [master.grad for master in masters]
    grads = [(65536 * grad).half() for grad in wide_grads]
    values = [master.half() for master in masters]

    def step():
        torch._foreach_copy_(wide_grads, grads)
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        torch._foreach_copy_(values, masters)

    return {"fused": step}


def is_label(logits, labels):
    return labels[:, None] == torch.arange(logits.shape[1], device=logits.device)


def sigmoid_focal(logits, labels, gamma):
    positive = is_label(logits, labels)
    x = logits.float()
    miss = torch.where(positive, -x, x)
    return (torch.where(positive, ALPHA, 1 - ALPHA) * torch.sigmoid(miss) ** gamma * F.softplus(miss)).sum()


def focus(cross_entropy, gamma):
    return (ALPHA * (-torch.expm1(-cross_entropy)) ** gamma * cross_entropy).sum()


def softmax_focal(logits, labels, gamma):
    return focus(F.cross_entropy(logits.float(), labels, reduction="none"), gamma)


def masked_softmax_focal(logits, labels, gamma):
    """No gather, and so no scatter in the gradient, which can keep the compiler from fusing it."""
    x = logits.float()
    return focus(x.logsumexp(1) - torch.where(is_label(x, labels), x, 0).sum(1), gamma)


def torchvision_sigmoid_focal(logits, labels, gamma):
    targets = is_label(logits, labels).to(logits.dtype)
    return torchvision.ops.sigmoid_focal_loss(logits, targets, ALPHA, gamma, reduction="sum")


def textbook_softmax_focal(logits, labels, gamma):
    cross_entropy = F.cross_entropy(logits, labels, reduction="none")
    return (ALPHA * (1 - torch.exp(-cross_entropy)) ** gamma * cross_entropy).sum()


def in_float32(loss):
    return lambda logits, labels, gamma: loss(logits.float(), labels, gamma)


def focal(spec, device):
    rows, classes = spec["shape"]
    sigmoid = spec["kind"] == "sigmoid"
    logits = (2 * torch.randn(rows, classes, device=device)).to(dtype_of(spec["dtype"]))
    labels = torch.randint(classes + sigmoid, (rows,), device=device)
    gamma = spec.get("gamma", 2)
    loss = sigmoid_focal if sigmoid else softmax_focal
    leaf = logits.detach().requires_grad_()

    def fused(function):
        with_grad = compiled(torch.func.grad_and_value(function))
        return lambda: with_grad(logits, labels, gamma)

    variants = {"eager": lambda: torch.autograd.grad(loss(leaf, labels, gamma), leaf), "compile": fused(loss)}
    # Which form compiles to the fastest code depends on the shape, so the ones that users write are timed too.
    name, usual = ("torchvision", torchvision_sigmoid_focal) if sigmoid else ("textbook", textbook_softmax_focal)
    variants[f"compile, {name}"] = fused(usual)
    if logits.dtype != torch.float32:
        variants[f"compile, {name} in float32"] = fused(in_float32(usual))
    if not sigmoid:
        variants["compile, masked"] = fused(masked_softmax_focal)
    return variants


def batch_norm(spec, device):
    layout = torch.channels_last if spec.get("channelsLast") else torch.contiguous_format
    x, dy = (
        torch.randn(spec["shape"], device=device, dtype=dtype_of(spec["dtype"])).contiguous(memory_format=layout)
        for _ in range(2)
    )
    channels = x.shape[1]
    weight, bias, mean = (torch.randn(channels, device=device) for _ in range(3))
    variance = torch.ones(channels, device=device)
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    count = torch.full((1,), x.numel() // channels, dtype=torch.float32, device=device)
    whole_count = count.int()

    def standard(x, weight, bias):
        return F.batch_norm(x, mean, variance, weight, bias, True, MOMENTUM, EPS)

    def native(x, weight, bias):
        return torch.native_batch_norm(x, weight, bias, mean, variance, True, MOMENTUM, EPS)[0]

    def both_passes(forward):
        return lambda: torch.autograd.grad(forward(*leaves), leaves, dy)

    def sync_kernels():
        """What nn.SyncBatchNorm launches on each rank, without its collectives."""
        local_mean, local_invstd = torch.batch_norm_stats(x, EPS)
        moments = torch.batch_norm_gather_stats_with_counts(
            x, local_mean[None], local_invstd[None], mean, variance, MOMENTUM, EPS, count
        )
        output = torch.batch_norm_elemt(x, weight, bias, *moments, EPS)
        sum_dy, sum_dy_xmu, _, _ = torch.batch_norm_backward_reduce(dy, x, *moments, weight, True, True, True)
        return output, torch.batch_norm_backward_elemt(dy, x, *moments, weight, sum_dy, sum_dy_xmu, whole_count)

    return {
        "cuDNN": both_passes(standard),
        "native": both_passes(native),
        "compile": both_passes(compiled(standard)),
        "SyncBatchNorm": sync_kernels,
    }


def copy(spec, device):
    if spec["from"] == "uint8":
        source = torch.randint(256, spec["shape"], device=device, dtype=torch.uint8)
    else:
        source = torch.randn(spec["shape"], device=device).to(dtype_of(spec["from"]))
    dims, dtype = spec.get("permute"), dtype_of(spec["to"])
    view = source.permute(dims) if dims else source
    destination = torch.empty(view.shape, device=device, dtype=dtype)
    variants = {"eager": lambda: destination.copy_(view)}
    if dims:
        rearrange = compiled(lambda x: x.permute(dims).to(dtype).contiguous())
        variants["compile"] = lambda: rearrange(source)
    return variants


def upload(spec, device):
    source = torch.randn(spec["shape"], device=device).cpu()
    if spec["pinned"] and device != "cpu":
        source = source.pin_memory()
    destination = torch.empty(spec["shape"], device=device)
    return {"eager": lambda: destination.copy_(source, non_blocking=True)}


def example(spec, device):
    """The network of examples/fashion-mnist, under autocast."""
    batch, pixels = spec["shape"][0], 784
    images = torch.randn(8 * batch, pixels, device=device, dtype=torch.float16)
    labels = torch.randint(10, (8 * batch,), device=device)
    rows = torch.arange(0, 8 * batch, 8, device=device)

    def training_step(prepare):
        network = nn.Sequential(
            *(nn.Linear(pixels, 512, bias=False), nn.BatchNorm1d(512), nn.ReLU()),
            *(nn.Linear(512, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU()),
            nn.Linear(256, 10),
        ).to(device)
        optimizer = fused_adamw(network.parameters(), device, weight_decay=0)
        scaler = grad_scaler(device)

        @prepare
        def forward():
            with torch.autocast(images.device.type, torch.float16, cache_enabled=False):
                logits = network(images.index_select(0, rows))
            return softmax_focal(logits, labels.index_select(0, rows), 2) / batch

        def step():
            scaler.scale(forward()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return step

    return {"eager": training_step(lambda forward: forward), "compile": training_step(compiled)}
