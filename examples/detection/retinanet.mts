// RetinaNet (Lin et al., 2017). With a depth of 50 it is torchvision's `retinanet_resnet50_fpn`, key for key.
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import { ANCHORS_PER_CELL, anchorsFor } from './anchors.mjs';
import { Backbone } from './fpn.mjs';
import { Layers, type Placement } from './layers.mjs';
import type { ResNetShape } from './resnet.mjs';

export interface RetinaNetShape extends ResNetShape {
  /**
   * The channels of the pyramid and the heads.
   * @defaultValue 256
   */
  channels?: number;
  /**
   * The hidden convolutions of each head.
   * @defaultValue 4
   */
  headDepth?: number;
}

/** One pyramid level's outputs, for the anchors from `firstAnchor` on. */
export interface Level {
  firstAnchor: number;
  /** [N, anchors, classes] */
  logits: ws.Tensor;
  /** [N, anchors, 4], encoded as matchAnchors' targets are. */
  offsets: ws.Tensor;
}

/** Every class starts at this probability, or the background's loss would swamp the first steps. */
const PRIOR = 0.01;

class Tower extends nn.Module {
  readonly conv: nn.Sequential;

  constructor(make: Layers, channels: number, depth: number) {
    super();
    const hidden = () => new nn.Sequential(make.headConv(channels, channels, { bias: 0, activation: 'relu' }));
    this.conv = new nn.Sequential(...Array.from({ length: depth }, hidden));
  }

  /** A row for each anchor. Of a channels-last output that is a view, so nothing is copied. */
  protected perAnchor(last: nn.Conv2d, features: ws.Tensor): ws.Tensor {
    return ws.scope(() => {
      const output = last.forward(this.conv.forward(features));
      const [images, channels, height, width] = output.shape;
      return output
        .permute([0, 2, 3, 1])
        .reshape([images, height * width * ANCHORS_PER_CELL, channels / ANCHORS_PER_CELL]);
    });
  }
}

class ClassificationHead extends Tower {
  readonly cls_logits: nn.Conv2d;

  constructor(make: Layers, channels: number, depth: number, classes: number) {
    super(make, channels, depth);
    this.cls_logits = make.headConv(channels, ANCHORS_PER_CELL * classes, { bias: Math.log(PRIOR / (1 - PRIOR)) });
  }

  forward(features: ws.Tensor): ws.Tensor {
    return this.perAnchor(this.cls_logits, features);
  }
}

class RegressionHead extends Tower {
  readonly bbox_reg: nn.Conv2d;

  constructor(make: Layers, channels: number, depth: number) {
    super(make, channels, depth);
    this.bbox_reg = make.headConv(channels, ANCHORS_PER_CELL * 4, { bias: 0 });
  }

  forward(features: ws.Tensor): ws.Tensor {
    return this.perAnchor(this.bbox_reg, features);
  }
}

export class RetinaNet extends nn.Module {
  readonly classes: number;
  readonly backbone: Backbone;
  readonly head: { classification_head: ClassificationHead; regression_head: RegressionHead };

  constructor(options: RetinaNetShape & Placement & { classes: number }) {
    super();
    const { classes, channels = 256, headDepth = 4 } = options;
    const make = new Layers(options);
    this.classes = classes;
    this.backbone = new Backbone(make, options, channels);
    this.head = {
      classification_head: new ClassificationHead(make, channels, headDepth, classes),
      regression_head: new RegressionHead(make, channels, headDepth),
    };
  }

  /** [A, 4] in row-major order, for images of this size. */
  anchors(height: number, width: number): Float32Array {
    return anchorsFor(height, width);
  }

  /** Images are [N, 3, H, W], normalised and channels-last. */
  forward(images: ws.Tensor): Level[] {
    return ws.scope(() =>
      this.#levels(images).map(({ features, firstAnchor }) => ({
        firstAnchor,
        logits: this.head.classification_head.forward(features),
        offsets: this.head.regression_head.forward(features),
      })),
    );
  }

  #levels(images: ws.Tensor) {
    let endAnchor = 0;
    return this.backbone.levels(images).map((features) => {
      const firstAnchor = endAnchor;
      endAnchor += ANCHORS_PER_CELL * features.shape[2] * features.shape[3];
      return { features, firstAnchor, endAnchor };
    });
  }

  /**
   * Focal loss on the classes plus L1 loss on the boxes, given what `matchAnchors` returns. Each image's loss is divided
   * by its own positive anchors, and their sum by `batch`. On several ranks that is the joined batch over the world
   * size, so that the ranks' mean is the joined batch's loss however unevenly it is shared.
   */
  loss(images: ws.Tensor, matches: { labels: ws.Tensor; targets: ws.Tensor }, batch = images.shape[0]): ws.Tensor {
    const { labels, targets } = matches;
    const { dtype } = targets;
    return ws.scope(() => {
      const isPositive = ws.mul(ws.greater(labels, -1).to({ dtype }), ws.less(labels, this.classes).to({ dtype }));
      const normalizer = ws.mul(ws.maximum(ws.sum(isPositive, { dim: 1 }), 1), batch);
      const weight = isPositive.reshape([...labels.shape, 1]);

      // Level by level, the logits are never joined, and are freed as soon as their loss has read them. As plain terms
      // of the sum, the losses make their gradients in that same pass.
      const { classification_head: classifier, regression_head: regressor } = this.head;
      const terms = this.#levels(images).flatMap(({ features, firstAnchor, endAnchor }) => {
        const own = (all: ws.Tensor) => all.slice(1, firstAnchor, endAnchor);
        const boxOptions = { beta: 0, weight: own(weight), normalizer };
        return [
          ws.scope(() => ws.sigmoidFocalLoss(classifier.forward(features), own(labels), { normalizer })),
          ws.scope(() => ws.smoothL1Loss(regressor.forward(features), own(targets), boxOptions)),
        ];
      });
      return terms.reduce((total, term) => ws.add(total, term));
    });
  }
}
