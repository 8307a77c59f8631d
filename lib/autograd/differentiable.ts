import { callSynchronous, expectObject } from '../runtime/arguments.js';
import { invalid, show, unexpected } from '../runtime/errors.js';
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
import { joinSideStream } from './side-stream.js';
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

function expectGradient(index: number, gradient: Gradient, given: unknown): View {
  const name = `the gradient of input ${index}, which needs one,`;
  const view = Tensor.viewOf(OP, name, given);
  if (!sameShape(view.shape, gradient.shape) || !FLOATS.includes(view.dtype))
    throw unexpected(OP, name, `floats of shape ${show(gradient.shape)}`, given);
  return view;
}

function runBackward(backward: ForwardPass['backward'], gradOutput: Tensor, inputs: (Gradient | undefined)[]): void {
  const upstream = Tensor.viewOf(OP, 'gradOutput', gradOutput).storage;
  const { version } = upstream;
  const made: Resource[] = [];
  // `backward` may write what a later op has saved, such as this op's output.
  joinSideStream();
  try {
    const given: unknown = collecting(made, () => callSynchronous(BACKWARD, () => backward(gradOutput)));
    // Other gradients may share its memory.
    if (upstream.version !== version)
      throw invalid(OP, 'expected backward to leave gradOutput unchanged, got one that wrote it; write to a copy');
    if (!Array.isArray(given) || given.length !== inputs.length)
      throw unexpected(OP, 'the result of backward', `an array of ${inputs.length}, one for each input`, given);
    const held = inputs.map(
      (gradient, index) =>
        gradient && { gradient, tensor: Tensor.sharing(expectGradient(index, gradient, given[index])) },
    );
    for (const resource of made.splice(0)) resource.dispose();
    for (const { gradient, tensor } of held.filter((input) => input !== undefined)) {
      const view = Tensor.viewOf(OP, 'a gradient', tensor);
      // Memory that the user still holds, such as a scratch buffer, may be written again before it is read.
      if (view.storage.hasOneHolder || view.storage === upstream) gradient.addView(view);
      else gradient.addCopyOf(view);
    }
  } finally {
    for (const resource of made) resource.dispose();
  }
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
    runBackward(backward, upstream.total(), gradients);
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
      return gradient ? [{ name, view, gradient, claimed: false }] : [];
    });
    if (!tape) return scope(() => Tensor.sharing(runForward(untyped, inputs).view));
    if (tracked.length === 0) return scope(() => detach(runForward(untyped, inputs).output));
    tape.keepEarlierConstants();
    let result!: Tensor;
    tape.record(new Node(OP, tracked), (node) => (result = record(node, untyped, views)), undefined);
    return result;
  };
});
