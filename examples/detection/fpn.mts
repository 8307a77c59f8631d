// The feature pyramid (Lin et al., 2016) with RetinaNet's two extra levels, under torchvision's state-dict keys.
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import type { Layers } from './layers.mjs';
import { ResNetBody, type ResNetShape } from './resnet.mjs';

class FeaturePyramid extends nn.Module {
  readonly inner_blocks: nn.Sequential[];
  readonly layer_blocks: nn.Sequential[];
  readonly extra_blocks: { p6: nn.Conv2d; p7: nn.Conv2d };

  constructor(make: Layers, inputs: number[], channels: number) {
    super();
    this.inner_blocks = inputs.map((width) => new nn.Sequential(make.pyramidConv(width, channels, 1)));
    this.layer_blocks = inputs.map(() => new nn.Sequential(make.pyramidConv(channels, channels, 3)));
    const halving = () => make.pyramidConv(channels, channels, 3, 2);
    this.extra_blocks = { p6: halving(), p7: halving() };
  }

  levels(features: ws.Tensor[]): ws.Tensor[] {
    const merged = features.map((feature, level) => this.inner_blocks[level].forward(feature));
    for (let level = merged.length - 2; level >= 0; level--) {
      const [, , height, width] = merged[level].shape;
      merged[level] = ws.add(merged[level], ws.upsampleNearest2d(merged[level + 1], { size: [height, width] }));
    }
    const [p3, p4, p5] = merged.map((feature, level) => this.layer_blocks[level].forward(feature));
    const p6 = this.extra_blocks.p6.forward(p5);
    return [p3, p4, p5, p6, this.extra_blocks.p7.forward(ws.relu(p6))];
  }
}

/** A ResNet under a feature pyramid. */
export class Backbone extends nn.Module {
  readonly body: ResNetBody;
  readonly fpn: FeaturePyramid;

  constructor(make: Layers, shape: ResNetShape, channels: number) {
    super();
    this.body = new ResNetBody(make, shape);
    this.fpn = new FeaturePyramid(make, this.body.channels, channels);
  }

  /** P3 to P7, at strides 8 to 128. */
  levels(images: ws.Tensor): ws.Tensor[] {
    return ws.scope(() => this.fpn.levels(this.body.features(images)));
  }
}
