// Every op goes through here: `defineOp` counts its arguments, `Operands` checks them, and `launch` queues its kernels
// and, inside `gradients`, records it.
import { Node, type Tracked } from '../autograd/node.js';
import { noGradient, Tape } from '../autograd/tape.js';
import type { Place } from '../runtime/device.js';
import { invalid } from '../runtime/errors.js';
import { expectAtMost } from '../runtime/strict.js';
import { recording } from '../tensor/recording.js';
import { Launch } from './launch.js';
import { Operands } from './operands.js';

/** A public op. `body` takes as many arguments as it declares, so none may have a default value. */
export function defineOp<Arguments extends unknown[], Result>(
  op: string,
  body: (operands: Operands, ...args: Arguments) => Result,
): (...args: Arguments) => Result {
  const most = body.length - 1;
  const call = (...args: Arguments) => {
    if (args.length > most) expectAtMost(op, most, args);
    return body(new Operands(op), ...args);
  };
  return Object.defineProperties(call, { name: { value: op }, length: { value: most } });
}

/**
 * Describes an op's gradient, right after its forward pass and only if an argument needs one. It asks `node` for the
 * arguments' gradients, saves what it will read (the launch's temporaries are still there), and calls `node.derive`.
 */
export type Derivative<Result> = (node: Node, result: Result) => void;

/** For an op whose result is piecewise constant, such as indices or truth values. */
export const NO_GRADIENT_NEEDED: Derivative<unknown> = () => undefined;

/** Those that need a gradient, if the op is to be recorded. */
function trackedArguments(
  { op, tracked, destination }: Pick<Operands, 'op'> & Partial<Operands>,
  derivative: Derivative<never> | undefined,
): Tracked[] | undefined {
  if (!tracked || derivative === NO_GRADIENT_NEEDED) return undefined;
  if (!derivative) throw noGradient(op, tracked[0].name);
  if (destination === undefined) return tracked;
  throw invalid(
    op,
    `expected no ${destination} when ${tracked[0].name} needs a gradient, got one; inside gradients, use the result that ${op} returns`,
  );
}

/** Without a `derivative`, an argument that needs a gradient is an error. Ops that `body` calls are not recorded. */
export function launch<T>(
  operands: Operands | { op: string; place: Place },
  body: (call: Launch) => T,
  derivative?: Derivative<T>,
): T {
  const tape = Tape.active;
  const tracked = tape && trackedArguments(operands, derivative);
  const call = new Launch(operands.op, operands.place);
  recording.active = undefined;
  try {
    const result = body(call);
    call.finish();
    if (tracked && derivative) tape.record(new Node(call.op, tracked), derivative, result);
    return result;
  } finally {
    recording.active = tape;
    call.dispose();
  }
}
