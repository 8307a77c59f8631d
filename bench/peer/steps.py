"""Whole training steps of torchvision's models, as bench/workloads/step.mts runs warpstep's."""

import torch
import torch.nn.functional as F
import torchvision
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from workloads import compiled, fused_adamw, is_label

ANCHORS_PER_CELL = 9
POSITIVE_SHARE = 0.002


def resnet(images, depth, classes):
    model = torchvision.models.get_model(f"resnet{depth}", num_classes=classes)
    labels = torch.randint(classes, (len(images),), device=images.device)
    return model, lambda: F.cross_entropy(model(images), labels)


def matched_anchors(images, classes, stride):
    """Labels and box targets for one level of the pyramid. The loss does the same work whatever they are."""
    batch, _, height, width = images.shape
    count = batch * -(-height // stride) * -(-width // stride) * ANCHORS_PER_CELL
    positive = torch.rand(count, device=images.device) < POSITIVE_SHARE
    labels = torch.where(positive, torch.randint(classes, (count,), device=images.device), classes)
    return labels, torch.randn(count, 4, device=images.device)


def create_retinanet(depth, classes):
    """At depth 50 this is retinanet_resnet50_fpn with no weights."""
    backbone = resnet_fpn_backbone(
        backbone_name=f"resnet{depth}",
        weights=None,
        norm_layer=torch.nn.BatchNorm2d,
        trainable_layers=5,
        returned_layers=[2, 3, 4],
        extra_blocks=LastLevelP6P7(256, 256),
    )
    return RetinaNet(backbone, classes)


def retinanet(images, depth, classes):
    """torchvision's own loss loops over images and indexes by masks, which waits for the device and breaks the graph.

    This one masks by multiplying, and takes each level by itself to save joining them.
    """
    model = create_retinanet(depth, classes)
    classifier, regressor = model.head.classification_head, model.head.regression_head
    levels = [matched_anchors(images, classes, stride) for stride in (8, 16, 32, 64, 128)]

    def by_anchor(output, width):
        return output.permute(0, 2, 3, 1).reshape(-1, width).float()

    def loss():
        total, positives = 0, 0
        for features, (labels, targets) in zip(model.backbone(images).values(), levels, strict=True):
            logits = by_anchor(classifier.cls_logits(classifier.conv(features)), classes)
            deltas = by_anchor(regressor.bbox_reg(regressor.conv(features)), 4)
            positive = (labels >= 0) & (labels < classes)
            focal = torchvision.ops.sigmoid_focal_loss(logits, is_label(logits, labels).float())
            total = total + (focal * (labels >= 0)[:, None]).sum()
            total = total + ((deltas - targets).abs() * positive[:, None]).sum()
            positives = positives + positive.sum()
        return total / positives.clamp(min=1)

    return model, loss


def step(spec, device):
    """The variants share one model and optimizer, so that the process holds no more than a user's would."""
    torch.backends.cudnn.benchmark = True
    images = torch.randn(spec["shape"], device=device, dtype=torch.bfloat16)
    images = images.contiguous(memory_format=torch.channels_last)
    model, loss = {"resnet": resnet, "retinanet": retinanet}[spec["model"]](images, spec["depth"], spec["classes"])
    model.to(device, memory_format=torch.channels_last)
    optimizer = fused_adamw(model.parameters(), device, weight_decay=0.05, lr=1e-4)

    def forward():
        with torch.autocast(images.device.type, torch.bfloat16):
            return loss()

    def training_step(forward):
        def run():
            forward().backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    return {"eager": training_step(forward), "compile": training_step(compiled(forward))}
