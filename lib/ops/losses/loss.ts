// What all losses share: their `WithGrad` form, and their gradient on the tape.
import type { PendingGradient } from '../../autograd/gradient.js';
import { Tape } from '../../autograd/tape.js';
import { FINITE } from '../../runtime/arguments.js';
import { Resources } from '../../runtime/owned.js';
import { type OpResults, results } from '../../runtime/results.js';
import { evaluateInto, formulaOf } from '../../tensor/arithmetic.js';
import { FLOATS, wideOf } from '../../tensor/dtype.js';
import type { Shape } from '../../tensor/shape.js';
import { type Scalar, Tensor } from '../../tensor/tensor.js';
import type { View } from '../../tensor/view.js';
import { launch } from '../gateway.js';
import { div } from '../general/index.js';
import { type Launch, resultOf } from '../launch.js';
import type { Operands } from '../operands.js';

export interface GradOptions {
  /**
   * The upstream gradient or loss scale; under 'none' also a tensor of the loss's shape. It scales `grad` only.
   * @defaultValue 1
   */
  gradOutput?: Scalar;
  /** Where the gradient goes; may be the logits themselves. */
  out?: Tensor;
}

export interface LossWithGrad extends OpResults {
  loss: Tensor;
  grad: Tensor;
}

export interface GradRequest {
  scale: number | View;
  /** A factor for each element of the unreduced loss. */
  upstream?: View;
  out?: View;
  /** Says that the kernel can write over the prediction as it lies, which is `out`. */
  gradInPlace?: boolean;
}

export interface Results {
  loss: View;
  grad: View | undefined;
}

/** Queues one pass over the data, which gives the loss and, on request, a gradient. */
export type Pass = (call: Launch, reduced: boolean, request?: GradRequest) => Results;

/** A loss whose arguments have been checked. */
export interface Loss {
  /** The prediction, whose gradient `pass` gives. */
  x: View;
  pass: Pass;
  reduced: boolean;
  unreducedShape: Shape;
  /** Everything that `pass` reads, by name. */
  reads: Record<string, View | number | undefined>;
  /** A second argument that has a gradient, and the pass that gives it. */
  target?: { view: View; pass: Pass };
}

export const GRAD_OPTIONS = ['gradOutput', 'out'];
const RESCALE = formulaOf('rescale');

/** The loss and the gradient of its prediction, from one pass. */
export function launchWithGrad(operands: Operands, loss: Loss, { gradOutput, out }: GradOptions): LossWithGrad {
  const { x, reduced } = loss;
  const perLoss =
    !reduced && gradOutput instanceof Tensor && Tensor.viewOf(operands.op, 'gradOutput', gradOutput).size !== 1;
  const request = {
    upstream: perLoss ? operands.tensor('gradOutput', gradOutput, FLOATS, loss.unreducedShape) : undefined,
    scale: perLoss ? 1 : operands.scalar('gradOutput', gradOutput, FINITE, 1),
    out: operands.optionalWritten('out', out, [x.dtype], x.shape),
  };
  return launch(operands, (call) => {
    const made = loss.pass(call, reduced, request);
    return results({ loss: Tensor.sharing(made.loss), grad: resultOf(out, made.grad as View) }, out && [out]);
  });
}

function requestFor(upstream: PendingGradient, reduced: boolean): GradRequest {
  if (upstream.seed !== undefined) return { scale: upstream.seed };
  return reduced ? { scale: upstream.totalView() } : { scale: 1, upstream: upstream.totalView() };
}

/**
 * The loss, recorded on the tape. A reduced loss is nearly always the root or a term of it, where its upstream gradient
 * is the tape's seed. So its forward pass makes the gradient for that seed too, and its backward pass launches nothing.
 * For another upstream gradient it rescales that one, so the prediction, often a step's largest tensor, need not be kept.
 */
export function launchLoss(operands: Operands, loss: Loss): Tensor {
  const { x, reduced, target } = loss;
  if (!operands.tracked) return launch(operands, (call) => Tensor.sharing(loss.pass(call, reduced).loss));

  const seed = reduced && operands.needsGradient(x) ? Tape.active?.seed : undefined;
  let early: Tensor | undefined;
  const forward = (call: Launch) => {
    const results = loss.pass(call, reduced, seed === undefined ? undefined : { scale: seed });
    early = results.grad && Tensor.sharing(results.grad);
    return Tensor.sharing(results.loss);
  };
  return launch(operands, forward, (node, result) => {
    const earlyGrad = early && Tensor.viewOf(node.op, 'the gradient', early);
    const earlyMemory = node.add(new Resources());
    if (earlyGrad) earlyMemory.add(earlyGrad.storage.hold());
    early?.dispose();
    const [xGradient, targetGradient] = [node.gradientOf(x), node.gradientOf(target?.view)];
    // In float16 the early gradient may have underflowed, and a seed on the device may be 0.
    const rescales = typeof seed === 'number' && seed !== 0 && x.dtype !== 'float16';
    for (const [name, read] of Object.entries({ ...loss.reads, gradOutput: seed })) {
      if (typeof read === 'object' && (!rescales || target)) node.save(name, read);
    }
    // The loss itself is not wanted again, and is cheapest reduced.
    const gradientBy = (pass: Pass, upstream: PendingGradient) =>
      launch(operands, (call) => Tensor.sharing(pass(call, true, requestFor(upstream, reduced)).grad as View));

    node.derive(result, (upstream) => {
      if (earlyGrad && upstream.seed === seed) {
        xGradient?.addView(earlyGrad);
      } else if (earlyGrad && rescales) {
        const factor = Tensor.viewOf(node.op, 'the gradient', div(upstream.total(), seed));
        evaluateInto(node.op, RESCALE, wideOf(x.dtype), earlyGrad, [earlyGrad, factor]);
        xGradient?.addView(earlyGrad);
      } else {
        earlyMemory.dispose();
        xGradient?.add(gradientBy(loss.pass, upstream));
      }
      if (target) targetGradient?.add(gradientBy(target.pass, upstream));
    });
  });
}
