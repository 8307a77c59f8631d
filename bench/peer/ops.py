"""warpstep's ops as a PyTorch user would write them, under warpstep's names and with its options in snake case.

The sweep times these, and scripts/parity checks warpstep's results against them.
"""

import torch
import torch.nn.functional as F
import torchvision
from torchvision.models.detection._utils import BoxCoder, Matcher

CHANNEL_DIMS = (0, 2, 3)
EPS = 1e-5


def reduction_op(function):
    def run(x, dim=None, keep_dims=False):
        return function(x, tuple(range(x.dim())) if dim is None else dim, keepdim=keep_dims)

    return run


def extreme(of_tensors, of_number):
    return lambda a, b: of_tensors(a, b) if torch.is_tensor(b) else of_number(a, b)


def matmul(a, b, bias=None):
    return a @ b if bias is None else torch.addmm(bias, a, b)


def reduce_loss(loss, reduction, rows):
    """warpstep's mean of a focal loss is over rows, where torchvision's is over elements."""
    return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.sum() / rows


def sigmoid_focal_loss(logits, labels, gamma=2, alpha=0.25, reduction="mean", dim=-1, ignore_index=None):
    targets = labels
    if not labels.is_floating_point():
        classes = torch.arange(logits.shape[dim], device=logits.device)
        trailing = [1] * (logits.dim() - 1 - dim % logits.dim())
        targets = (labels.unsqueeze(dim) == classes.view(-1, *trailing)).to(logits.dtype)
    loss = torchvision.ops.sigmoid_focal_loss(logits, targets, -1 if alpha is None else alpha, gamma)
    if ignore_index is not None:
        loss = loss * (labels != ignore_index).unsqueeze(dim)
    return reduce_loss(loss, reduction, logits.numel() // logits.shape[dim])


def cross_entropy(logits, labels, dim=-1, ignore_index=-100, **options):
    soft = labels.is_floating_point()
    labels = labels.movedim(dim, 1) if soft else labels.long()
    return F.cross_entropy(logits.movedim(dim, 1), labels, ignore_index=ignore_index, **options)


def softmax_focal_loss(logits, labels, gamma=2, alpha=0.25, reduction="mean", dim=-1, ignore_index=-100):
    def focus(surprise):
        return (1 if alpha is None else alpha) * (-torch.expm1(-surprise)) ** gamma * surprise

    if labels.is_floating_point():
        loss = (labels * focus(-logits.log_softmax(dim))).sum(dim)
    else:
        loss = focus(cross_entropy(logits, labels, dim, ignore_index, reduction="none"))
    return reduce_loss(loss, reduction, loss.numel())


def with_grad(loss_op):
    def run(logits, labels, **options):
        logits = logits.detach().requires_grad_()
        loss = loss_op(logits, labels, **options)
        return loss, torch.autograd.grad(loss.sum(), logits)[0]

    return run


def smooth_l1_loss(x, target, beta=1.0, weight=None, reduction="mean"):
    if weight is None:
        return F.smooth_l1_loss(x, target, beta=beta, reduction=reduction)
    return reduce_loss(weight * F.smooth_l1_loss(x, target, beta=beta, reduction="none"), reduction, x.numel())


def activate(x, activation):
    return x.relu_() if activation == "relu" else x


def conv2d(x, weight, activation=None, **options):
    return activate(F.conv2d(x, weight, **options), activation)


class BatchNorm:
    """Keeps a layer for each width, dtype and device, since making one is no part of a call."""

    def __init__(self):
        self.layers = {}

    def __call__(self, x, activation=None, residual=None):
        key = (x.shape[1], torch.promote_types(x.dtype, torch.float32), x.device)
        if key not in self.layers:
            self.layers[key] = torch.nn.BatchNorm2d(key[0], dtype=key[1], device=key[2])
        layer = self.layers[key]
        layer.weight.grad = layer.bias.grad = None
        output = layer(x)
        return activate(output if residual is None else output.add_(residual), activation)


def per_channel(values):
    return values[:, None, None]


def batch_norm_output(x, mean, variance, weight, bias):
    std = (variance + EPS).sqrt()
    norm = (x - per_channel(mean)) / per_channel(std)
    return torch.addcmul(per_channel(bias), norm, per_channel(weight)), norm, std


def batch_norm_input_grad(grad_output, weight, weight_grad, bias_grad, norm, std):
    count = grad_output.numel() // grad_output.shape[1]
    explained = torch.addcmul(per_channel(bias_grad / count), norm, per_channel(weight_grad / count))
    return (grad_output - explained) * per_channel(weight / std)


def match_anchors(anchors, boxes, labels, classes):
    """Targets are 0 where the anchor has no box."""
    matcher, coder = Matcher(0.5, 0.4, allow_low_quality_matches=True), BoxCoder((1.0, 1.0, 1.0, 1.0))
    all_labels, all_targets = [], []
    for own_boxes, own_labels in zip(boxes, labels, strict=True):
        matches = matcher(torchvision.ops.box_iou(own_boxes, anchors))
        positive, nearest = matches >= 0, matches.clamp(min=0)
        unmatched = torch.where(matches == Matcher.BETWEEN_THRESHOLDS, -1, classes)
        all_labels.append(torch.where(positive, own_labels[nearest], unmatched))
        all_targets.append(coder.encode_single(own_boxes[nearest], anchors) * positive[:, None])
    return torch.stack(all_labels), torch.stack(all_targets)


def nms(boxes, scores, iou, labels=None):
    ops = torchvision.ops
    kept = ops.nms(boxes, scores, iou) if labels is None else ops.batched_nms(boxes, scores, labels, iou)
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, kept, True)


def adam_step(states, step):
    """The op behind torch.optim.AdamW(fused=True). PyTorch has no reversible step, so this stands for those too."""
    lists = ([state[key] for state in states] for key in ("value", "grad", "m", "v"))
    steps = [torch.full((), float(step), device=states[0]["value"].device)] * len(states)
    rule = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    torch._fused_adamw_(*lists, [], steps, **rule, amsgrad=False, maximize=False)


def check_finite(tensors, flag):
    """Reads each tensor once. GradScaler's own check would also write them."""
    flag.copy_(~torch.stack(torch._foreach_norm(tensors, torch.inf)).isfinite().all())


def convert(x, dtype=None):
    return x.to(getattr(torch, dtype) if dtype else x.dtype, copy=True, memory_format=torch.contiguous_format)


def create_ops(device):
    def drawing(function):
        return lambda shape, dtype, seed=None: function(shape, dtype=getattr(torch, dtype), device=device)

    same_name = "relu neg abs exp log sqrt sigmoid tanh clamp pow add sub mul div less greater where".split()
    return {
        **{name: getattr(torch, name) for name in same_name},
        "silu": F.silu,
        "gelu": F.gelu,
        "reluBackward": lambda grad_output, output: torch.ops.aten.threshold_backward(grad_output, output, 0),
        "maximum": extreme(torch.maximum, torch.clamp_min),
        "minimum": extreme(torch.minimum, torch.clamp_max),
        "equal": torch.eq,
        "notEqual": torch.ne,
        "lessEqual": torch.le,
        "greaterEqual": torch.ge,
        "sum": reduction_op(torch.sum),
        "mean": reduction_op(torch.mean),
        "max": reduction_op(torch.amax),
        "min": reduction_op(torch.amin),
        "argmin": lambda x, dim=-1: x.argmin(dim),
        "logSoftmax": lambda x, dim=-1: x.log_softmax(dim),
        "argmax": lambda x, dim=-1: x.argmax(dim),
        "softmax": lambda x, dim=-1: x.softmax(dim),
        "layerNorm": lambda x, **options: F.layer_norm(x, x.shape[-1:], **options),
        "indexSelect": lambda x, indices: F.embedding(indices, x),
        "concat": torch.cat,
        "matmul": matmul,
        "rand": drawing(torch.rand),
        "randn": drawing(torch.randn),
        "dropout": F.dropout,
        "to": convert,
        "fill": torch.Tensor.fill_,
        "zeros": lambda shape: torch.zeros(shape, device=device),
        "full": lambda shape, value: torch.full(shape, float(value), device=device),
        "sigmoidFocalLoss": sigmoid_focal_loss,
        "softmaxFocalLoss": softmax_focal_loss,
        "crossEntropy": cross_entropy,
        "sigmoidFocalLossWithGrad": with_grad(sigmoid_focal_loss),
        "softmaxFocalLossWithGrad": with_grad(softmax_focal_loss),
        "crossEntropyWithGrad": with_grad(cross_entropy),
        "countPositives": lambda labels, classes: ((labels >= 0) & (labels < classes)).sum(),
        "smoothL1Loss": smooth_l1_loss,
        "conv2d": conv2d,
        "maxPool2d": lambda x, size, **options: F.max_pool2d(x, size, **options),
        "upsampleNearest2d": lambda x, size: F.interpolate(x, size),
        "SyncBatchNorm": BatchNorm(),
        "syncBnForwardMean": lambda x: x.mean(CHANNEL_DIMS),
        "syncBnForwardVar": lambda x, mean: (x - per_channel(mean)).square().mean(CHANNEL_DIMS),
        "syncBnForwardOutput": batch_norm_output,
        "syncBnBackwardParam": lambda dy, norm: ((dy * norm).sum(CHANNEL_DIMS), dy.sum(CHANNEL_DIMS)),
        "syncBnBackwardData": batch_norm_input_grad,
        "matchAnchors": match_anchors,
        "nms": nms,
        "adamStep": adam_step,
        "reversibleAdamStep": adam_step,
        "undoAdamStep": adam_step,
        "copyMany": lambda sources, destinations: torch._foreach_copy_(destinations, sources),
        "checkFinite": check_finite,
    }
