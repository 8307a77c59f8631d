// One call of any public op, alone or with its gradient. `npm run parity` checks the results of these calls.
import * as ws from 'warpstep';
import { type Argument, createTensor, isFloat, replaceTensors, tensorSpecsIn } from './arguments.mjs';
import type { Workload } from './index.mjs';
import { bytesPerElement } from './reference.mjs';
import { asActivation, lossWithGradient, upstreamFor } from './tape.mjs';

export interface CallSpec {
  op: 'call';
  /** An export of warpstep, or a key of `WRAPPED`. */
  callee: string;
  args: Argument[];
  /** Runs the backward pass too, to every float tensor that is not marked constant. */
  gradient?: boolean;
  /** What the backward pass must read again, besides the upstream gradient. */
  rereads?: 'inputs' | 'output';
  /** The bytes that the forward pass must move, if that is not each input and output once. */
  bytes?: number;
  /** Those of the backward pass, if that is not each gradient and what it `rereads` once. */
  backwardBytes?: number;
}

/** An op, and the objects that it needs. */
interface Callee {
  call: (...args: never[]) => unknown;
  parameters?: ws.Parameter[];
  held?: { dispose(): void }[];
}

interface BatchNormOptions {
  activation?: 'relu';
  residual?: ws.Tensor;
}

const HOST_BOUND_BYTES = 2 ** 24;

/** Draws from a generator, unless the call has a seed. */
const drawing = (draw: typeof ws.rand) => (): Callee => {
  const generator = new ws.RandomGenerator(1);
  const call = (shape: ws.Shape, { dtype, seed }: { dtype: ws.DType; seed?: number }) =>
    draw(shape, seed === undefined ? { dtype, generator } : { dtype, seed });
  return { call, held: [generator] };
};

/** Methods, and ops that need an object which JSON cannot describe. Each is made from a sample of its arguments. */
const WRAPPED: Partial<Record<string, (...sample: never[]) => Callee>> = {
  to: () => ({ call: (x: ws.Tensor, options?: ws.TensorOptions) => x.to(options) }),
  fill: () => ({ call: (x: ws.Tensor, value: number) => void x.fill(value) }),
  rand: drawing(ws.rand),
  randn: drawing(ws.randn),
  dropout() {
    const generator = new ws.RandomGenerator(1);
    return { call: (x: ws.Tensor, { p }: { p: number }) => ws.dropout(x, { p, generator }), held: [generator] };
  },
  SyncBatchNorm({ shape, dtype }: ws.Tensor, { activation }: BatchNormOptions) {
    const layer = new ws.SyncBatchNorm(shape[1], { activation, dtype: dtype === 'float64' ? dtype : 'float32' });
    const call = (x: ws.Tensor, { residual }: BatchNormOptions) => layer.forward(x, { residual }).output;
    return { call, parameters: layer.parameters(), held: [layer] };
  },
};

function calleeFor(name: string, sample: never[]): Callee {
  const wrap = WRAPPED[name];
  if (wrap) return wrap(...sample);
  const op = (ws as Record<string, unknown>)[name];
  if (typeof op !== 'function') throw new Error(`warpstep does not export ${name}`);
  return { call: op as Callee['call'] };
}

const tensorsIn = (result: unknown): ws.Tensor[] =>
  result instanceof ws.Tensor ? [result] : Object.values(result ?? {}).flatMap(tensorsIn);

const bytesOf = (tensors: ws.Tensor[]) =>
  tensors.reduce((bytes, { size, dtype }) => bytes + size * bytesPerElement(dtype), 0);

/**
 * Builds the arguments and makes the call once. Everything returned belongs to the caller's scope. Inputs of at least
 * `activationBytes` are treated as activations, and their `grads` may stay unwritten; the others are parameters.
 */
export function prepareCall({ callee, args, gradient }: CallSpec, activationBytes = Infinity) {
  const specs = tensorSpecsIn(args);
  const inputs = specs.map((spec, i) => createTensor(spec, i + 1));
  const argumentsFrom = (tensors: ws.Tensor[]) => {
    let next = 0;
    return replaceTensors(args, () => tensors[next++]) as never[];
  };
  const plain = argumentsFrom(inputs);
  const { call, parameters = [], held = [] } = calleeFor(callee, plain);
  const outputs = tensorsIn(call(...plain));
  if (!gradient) {
    const run = () => {
      ws.scope(() => void call(...plain));
    };
    return { inputs, outputs, grads: [] as ws.Tensor[], held, run };
  }

  const variables = inputs.filter(({ dtype }, i) => isFloat(dtype) && !specs[i].constant).map((x) => ws.parameter(x));
  const activations = variables.filter(({ value }) => bytesOf([value]) >= activationBytes);
  const source = ws.parameter(ws.zeros([]));
  const all = [...variables.filter((variable) => !activations.includes(variable)), ...parameters];
  if (activations.length > 0) all.push(source);
  const upstream = outputs[0].shape.length === 0 ? undefined : upstreamFor(outputs[0]);
  const tracked = (input: ws.Tensor) => {
    const activation = activations.find(({ value }) => value === input);
    return activation ? asActivation(activation, source, upstream?.size) : input;
  };
  const loss = () => {
    const output = call(...(activations.length > 0 ? argumentsFrom(inputs.map(tracked)) : plain)) as ws.Tensor;
    return upstream ? lossWithGradient(output, upstream) : output;
  };
  const run = () => {
    ws.gradients(all, loss).dispose();
  };
  const grads = variables.map(({ grad }) => grad);
  return { inputs, outputs, grads, upstream, held: [...held, source.value, source.grad], run };
}

export function call(spec: CallSpec): Workload {
  const { inputs, outputs, grads, upstream, held, run } = prepareCall(spec, HOST_BOUND_BYTES);
  const forwardBytes = spec.bytes ?? bytesOf([...inputs, ...outputs]);
  // A reduced loss can make its gradient in the forward pass, so it rereads nothing.
  const reread = spec.rereads && upstream ? { inputs, output: outputs }[spec.rereads] : [];
  const backwardBytes = spec.backwardBytes ?? bytesOf([...grads, ...reread, ...(upstream ? [upstream] : [])]);
  const bytes = forwardBytes + (spec.gradient ? backwardBytes : 0);
  return {
    bytes,
    run,
    faults: tensorSpecsIn(spec.args).some(({ bad, dtype }) => bad && !isFloat(dtype)),
    held: [...held, ...inputs, ...grads, ...(upstream ? [upstream] : [])],
  };
}
