import { callSynchronous, expectObject } from '../runtime/arguments.js';
import { show, unexpected } from '../runtime/errors.js';
import type { Resource } from '../runtime/owned.js';
import { collecting, scope } from '../runtime/scope.js';
import { strict } from '../runtime/strict.js';
import { FLOATS } from '../tensor/dtype.js';
import { sameShape } from '../tensor/shape.js';
import { Tensor } from '../tensor/tensor.js';
import { restride, type View } from '../tensor/view.js';
import { type Gradient, OP as BACKWARD } from './gradient.js';
import { Node, type Tracked } from './node.js';
import { detach } from './parameter.js';
import { Tape } from './tape.js';

const OP = 'differentiable';

export interface ForwardPass {
  output: Tensor;
  /** Gives a gradient for each input, or `undefined` for one that has none. It must not write `gradOutput`. */
  backward: (gradOutput: Tensor) => (Tensor | undefined)[];
}

function runForward(forward: (...inputs: Tensor[]) => ForwardPass, inputs: Tensor[]): ForwardPass & { view: View } {
  const run = () => callSynchronous(OP, () => forward(...inputs));
  const pass = Tape.active ? Tape.active.asCustomOp(run) : run();
  const { output, backward } = expectObject(OP, 'the result of forward', pass);
  const view = Tensor.viewOf(OP, 'output', output);
  if (typeof backward !== 'function') throw unexpected(OP, 'backward', 'a function', backward);
  // A view of its own, since the output may be one of the inputs.
  return { output, backward, view: restride(view, view.shape, view.strides) };
}

function handOver(given: unknown, gradients: readonly (Gradient | undefined)[]): void {
  if (!Array.isArray(given) || given.length !== gradients.length)
    throw unexpected(OP, 'the result of backward', `an array of ${gradients.length}, one for each input`, given);
  gradients.forEach((gradient, index) => {
    if (!gradient) return;
    const name = `the gradient of input ${index}, which needs one,`;
    const view = Tensor.viewOf(OP, name, given[index]);
    if (!sameShape(view.shape, gradient.shape) || !FLOATS.includes(view.dtype))
      throw unexpected(OP, name, `floats of shape ${show(gradient.shape)}`, given[index]);
    gradient.addView(view);
  });
}

function record(node: Node, forward: (...inputs: Tensor[]) => ForwardPass, views: View[]): Tensor {
  // The node keeps whatever `forward` sees or makes, since `backward` may close over any of it.
  const made: Resource[] = [];
  node.add({
    dispose() {
      for (const resource of made) resource.dispose();
    },
  });
  const { backward, view } = collecting(made, () =>
    runForward(
      forward,
      views.map((input, index) => detach(node.save(`input ${index}`, input))),
    ),
  );
  const result = Tensor.sharing(view);
  if (!FLOATS.includes(view.dtype)) return result;
  node.save('output', view);
  const gradients = views.map((input) => node.gradientOf(input));
  node.derive(result, (upstream) => {
    handOver(
      callSynchronous(BACKWARD, () => backward(upstream.total())),
      gradients,
    );
  });
  return result;
}

/** An op of your own. `forward` computes the output from the inputs, and returns it with its backward pass. */
export const differentiable = strict(function differentiable<Inputs extends Tensor[]>(
  forward: (...inputs: Inputs) => ForwardPass,
): (...inputs: Inputs) => Tensor {
  if (typeof forward !== 'function') throw unexpected(OP, 'forward', 'a function', forward);
  const untyped = forward as unknown as (...inputs: Tensor[]) => ForwardPass;
  return (...inputs) => {
    const views = inputs.map((input, index) => Tensor.viewOf(OP, `input ${index}`, input));
    const tape = Tape.active;
    const tracked = views.flatMap((view, index): Tracked[] => {
      const name = `input ${index}`;
      const gradient = tape?.gradientOf(OP, name, view);
      return gradient ? [{ name, view, gradient }] : [];
    });
    if (!tape || tracked.length === 0) return scope(() => detach(runForward(untyped, inputs).output));
    let result!: Tensor;
    tape.record(new Node(OP, tracked), (node) => (result = record(node, untyped, views)));
    return result;
  };
});
