// ResNet-18 and ResNet-50 (He et al., 2015). Fields are named so that state dicts have torchvision's keys.
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import { Layers, type Placement } from './layers.mjs';

export interface ResNetShape {
  depth: 18 | 50;
  /**
   * The channels of the stem, which every later stage scales with.
   * @defaultValue 64
   */
  width?: number;
}

/** What makes a block's input addable to its output, where the two differ in shape. */
function shortcut(make: Layers, inputs: number, outputs: number, stride: number): nn.Sequential | undefined {
  if (stride === 1 && inputs === outputs) return undefined;
  return new nn.Sequential(make.backboneConv(inputs, outputs, 1, stride), make.norm(outputs));
}

// Each batch norm applies the ReLU after it, and a block's last one adds the shortcut too, all in one pass.

class BasicBlock extends nn.Module {
  static readonly expansion = 1;
  readonly conv1: nn.Conv2d;
  readonly bn1: nn.BatchNorm;
  readonly conv2: nn.Conv2d;
  readonly bn2: nn.BatchNorm;
  readonly downsample: nn.Sequential | undefined;

  constructor(make: Layers, inputs: number, width: number, stride: number) {
    super();
    [this.conv1, this.bn1] = [make.backboneConv(inputs, width, 3, stride), make.norm(width, 'relu')];
    [this.conv2, this.bn2] = [make.backboneConv(width, width, 3), make.norm(width, 'relu')];
    this.downsample = shortcut(make, inputs, width, stride);
  }

  forward(x: ws.Tensor): ws.Tensor {
    return ws.scope(() => {
      const y = this.bn1.forward(this.conv1.forward(x));
      return this.bn2.forward(this.conv2.forward(y), { residual: this.downsample?.forward(x) ?? x });
    });
  }
}

class Bottleneck extends nn.Module {
  static readonly expansion = 4;
  readonly conv1: nn.Conv2d;
  readonly bn1: nn.BatchNorm;
  readonly conv2: nn.Conv2d;
  readonly bn2: nn.BatchNorm;
  readonly conv3: nn.Conv2d;
  readonly bn3: nn.BatchNorm;
  readonly downsample: nn.Sequential | undefined;

  constructor(make: Layers, inputs: number, width: number, stride: number) {
    super();
    const outputs = width * Bottleneck.expansion;
    [this.conv1, this.bn1] = [make.backboneConv(inputs, width, 1), make.norm(width, 'relu')];
    [this.conv2, this.bn2] = [make.backboneConv(width, width, 3, stride), make.norm(width, 'relu')];
    [this.conv3, this.bn3] = [make.backboneConv(width, outputs, 1), make.norm(outputs, 'relu')];
    this.downsample = shortcut(make, inputs, outputs, stride);
  }

  forward(x: ws.Tensor): ws.Tensor {
    return ws.scope(() => {
      let y = this.bn1.forward(this.conv1.forward(x));
      y = this.bn2.forward(this.conv2.forward(y));
      return this.bn3.forward(this.conv3.forward(y), { residual: this.downsample?.forward(x) ?? x });
    });
  }
}

const DESIGNS = {
  18: { Block: BasicBlock, blocks: [2, 2, 2, 2] },
  50: { Block: Bottleneck, blocks: [3, 4, 6, 3] },
};

/** A ResNet without its classifier. */
export class ResNetBody extends nn.Module {
  readonly conv1: nn.Conv2d;
  readonly bn1: nn.BatchNorm;
  readonly layer1: nn.Sequential;
  readonly layer2: nn.Sequential;
  readonly layer3: nn.Sequential;
  readonly layer4: nn.Sequential;
  /** The channels of each of the `features`. */
  readonly channels: number[];

  constructor(make: Layers, { depth, width = 64 }: ResNetShape) {
    super();
    const { Block, blocks } = DESIGNS[depth];
    [this.conv1, this.bn1] = [make.backboneConv(3, width, 7, 2), make.norm(width, 'relu')];
    const outputs = blocks.map((_, stage) => width * 2 ** stage * Block.expansion);
    [this.layer1, this.layer2, this.layer3, this.layer4] = blocks.map((count, stage) => {
      const block = (inputs: number, stride: number) => new Block(make, inputs, width * 2 ** stage, stride);
      const first = stage === 0 ? block(width, 1) : block(outputs[stage - 1], 2);
      return new nn.Sequential(first, ...Array.from({ length: count - 1 }, () => block(outputs[stage], 1)));
    });
    this.channels = outputs.slice(1);
  }

  /** C3, C4 and C5: the last three stages' outputs, at strides 8, 16 and 32. Images are [N, 3, H, W]. */
  features(images: ws.Tensor): ws.Tensor[] {
    const c3 = ws.scope(() => {
      const stem = ws.scope(() =>
        ws.maxPool2d(this.bn1.forward(this.conv1.forward(images)), { size: 3, stride: 2, padding: 1 }),
      );
      return this.layer2.forward(this.layer1.forward(stem));
    });
    const c4 = this.layer3.forward(c3);
    return [c3, c4, this.layer4.forward(c4)];
  }
}

/** torchvision's `resnet18` and `resnet50`. */
export class ResNet extends ResNetBody {
  readonly fc: nn.Linear;

  constructor({ classes, dtype, device, group, ...shape }: ResNetShape & Placement & { classes: number }) {
    super(new Layers({ dtype, device, group }), shape);
    this.fc = new nn.Linear(this.channels[2], classes, { dtype, device });
  }

  /** Logits, [N, classes]. Channels-last images are fastest. */
  forward(images: ws.Tensor): ws.Tensor {
    return ws.scope(() => this.fc.forward(ws.mean(this.features(images)[2], { dim: [2, 3] })));
  }
}
