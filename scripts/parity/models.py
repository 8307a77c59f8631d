"""PyTorch's side of models.mts. Errors are of whole tensors, in the 2-norm, against PyTorch in float64."""

import copy
import math

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision.models.detection.image_list import ImageList

# Rounding is 1e-16, and fifty layers of batch norm over a few values magnify it.
FLOAT64_TOLERANCE = 1e-11
# In bfloat16 our error may be this many times PyTorch's own under autocast, plus one rounding of the result.
TIMES_AUTOCAST = 2


def under(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def results_of(model, loss):
    loss.backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    statistics = {name: buffer for name, buffer in model.named_buffers() if "running_" in name}
    return {"loss": loss.detach(), **grads, **statistics}


def compare_model(ours, model, loss_of):
    model.load_state_dict(under("initial.", ours))
    wide = copy.deepcopy(model).double()
    exact = results_of(wide, loss_of(wide, torch.float64))
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, torch.float32)
    autocast = results_of(model, loss)

    def distance(tensor, name):
        return (tensor.double() - exact[name]).norm().item() if tensor.shape == exact[name].shape else math.inf

    for name, expected in exact.items():
        size = max(expected.norm().item(), torch.finfo(torch.float32).tiny)
        narrow_limit = TIMES_AUTOCAST * distance(autocast[name], name) + torch.finfo(torch.bfloat16).eps * size
        for dtype, allowed in (("float64", FLOAT64_TOLERANCE * size), ("bfloat16", narrow_limit)):
            yield f"{dtype}.{name}", distance(ours[f"{dtype}.{name}"], name) / allowed


def resnet(ours, settings):
    model = torchvision.models.resnet50(num_classes=settings["classes"])
    return compare_model(ours, model, lambda net, dtype: F.cross_entropy(net(ours["images"].to(dtype)), ours["labels"]))


def retinanet(ours, settings):
    """torchvision's own anchors, matching and loss. Only its resizing and normalising of images are left out."""
    targets = [
        {"boxes": boxes[labels >= 0].double(), "labels": labels[labels >= 0].long()}
        for boxes, labels in zip(ours["boxes"], ours["labels"], strict=True)
    ]

    def loss_of(model, dtype):
        images = ours["images"].to(dtype)
        features = list(model.backbone(images).values())
        outputs = {name: output.double() for name, output in model.head(features).items()}
        # Anchors take the features' dtype.
        anchors = model.anchor_generator(
            ImageList(images, [images.shape[2:]] * len(images)), [level.double() for level in features]
        )
        return sum(model.compute_loss(targets, outputs, anchors).values())

    model = torchvision.models.detection.retinanet_resnet50_fpn(
        weights=None, weights_backbone=None, num_classes=settings["classes"]
    )
    return compare_model(ours, model, loss_of)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.attention.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention.proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, vocabulary, context, width, heads, layers, **_):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])))


def transformer(ours, settings):
    model = Transformer(**settings)
    # PyTorch's attention makes its own mask, and its dropout has no state.
    ours = {name: tensor for name, tensor in ours.items() if name != "initial.mask" and "generator" not in name}
    tokens, labels = ours["tokens"].long(), ours["labels"].long()
    return compare_model(ours, model, lambda net, _: F.cross_entropy(net(tokens).flatten(0, 1), labels.flatten()))
