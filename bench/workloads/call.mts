// One call of any public op, alone or with its gradient. `npm run parity` checks the results of these calls.
import * as ws from 'warpstep';
import { type Argument, createTensor, isFloat, replaceTensors, tensorSpecsIn } from './arguments.mjs';
import type { Workload } from './index.mjs';
import { bytesPerElement } from './reference.mjs';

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

interface Callee {
  call: () => unknown;
  parameters?: ws.Parameter[];
  held?: { dispose(): void }[];
}

const HOST_BOUND_BYTES = 2 ** 24;

/** Methods, and ops that need an object which JSON cannot describe. */
const WRAPPED: Partial<Record<string, (...args: never[]) => Callee>> = {
  to: (x: ws.Tensor, options?: ws.TensorOptions) => ({ call: () => x.to(options) }),
  fill: (x: ws.Tensor, value: number) => ({ call: () => void x.fill(value) }),
  dropout(x: ws.Tensor, { p }: { p: number }) {
    const generator = new ws.RandomGenerator(1);
    return { call: () => ws.dropout(x, { p, generator }), held: [generator] };
  },
  SyncBatchNorm(x: ws.Tensor, { activation, residual }: { activation?: 'relu'; residual?: ws.Tensor }) {
    const layer = new ws.SyncBatchNorm(x.shape[1], { activation, dtype: x.dtype === 'float64' ? x.dtype : 'float32' });
    const call = () => layer.forward(x, { residual }).output;
    return { call, parameters: layer.parameters(), held: [layer] };
  },
};

function exported(name: string) {
  const op = (ws as Record<string, unknown>)[name];
  if (typeof op !== 'function') throw new Error(`warpstep does not export ${name}`);
  return op as (...args: unknown[]) => unknown;
}

function bind(callee: string, args: unknown[]): Callee {
  const wrap = WRAPPED[callee];
  if (wrap) return wrap(...(args as never[]));
  const op = exported(callee);
  return { call: () => op(...args) };
}

const tensorsIn = (result: unknown): ws.Tensor[] =>
  result instanceof ws.Tensor ? [result] : Object.values(result ?? {}).flatMap(tensorsIn);

const bytesOf = (tensors: ws.Tensor[]) =>
  tensors.reduce((bytes, { size, dtype }) => bytes + size * bytesPerElement(dtype), 0);

/** A stand-in for a loss that launches nothing, and gives its input the gradient `upstream`. */
export const lossWithGradient = (upstream: ws.Tensor, zero: ws.Tensor) =>
  ws.differentiable<[ws.Tensor]>(() => ({ output: zero.reshape([]), backward: () => [upstream] }));

/** A random gradient with the dtype and layout of `output`. */
export const upstreamFor = (output: ws.Tensor) =>
  ws.scope(() => ws.parameter(output).grad.copyFrom(ws.randn(output.shape, { dtype: output.dtype, seed: 0 })));

/** Builds the arguments and makes the call once. Everything returned belongs to the caller's scope. */
export function prepareCall({ callee, args, gradient }: CallSpec) {
  const inputs: ws.Tensor[] = [];
  const variables: ws.Parameter[] = [];
  const built = replaceTensors(args, (spec) => {
    const tensor = createTensor(spec, inputs.length + 1);
    inputs.push(tensor);
    if (gradient && isFloat(spec.dtype) && !spec.constant) variables.push(ws.parameter(tensor));
    return tensor;
  });
  const { call, parameters = [], held = [] } = bind(callee, built as unknown[]);
  const outputs = tensorsIn(call());
  const grads = variables.map(({ grad }) => grad);
  const forward = () => {
    ws.scope(() => void call());
  };
  if (!gradient) return { inputs, outputs, grads, held, run: forward };

  const all = [...variables, ...parameters];
  const zero = ws.zeros([]);
  const upstream = outputs[0].shape.length === 0 ? undefined : upstreamFor(outputs[0]);
  const toLoss = upstream ? lossWithGradient(upstream, zero) : (loss: ws.Tensor) => loss;
  const run = () => {
    ws.gradients(all, () => toLoss(call() as ws.Tensor)).dispose();
  };
  return { inputs, outputs, grads, upstream, held: [...held, zero], run };
}

export function call(spec: CallSpec): Workload {
  const { inputs, outputs, grads, upstream, held, run } = prepareCall(spec);
  const forwardBytes = spec.bytes ?? bytesOf([...inputs, ...outputs]);
  // A reduced loss can make its gradient in the forward pass, so it rereads nothing.
  const reread = spec.rereads && upstream ? { inputs, output: outputs }[spec.rereads] : [];
  const backwardBytes = spec.backwardBytes ?? bytesOf([...grads, ...reread, ...(upstream ? [upstream] : [])]);
  const bytes = forwardBytes + (spec.gradient ? backwardBytes : 0);
  return {
    bytes,
    run,
    faults: tensorSpecsIn(spec.args).some(({ bad, dtype }) => bad && !isFloat(dtype)),
    warmUpCalls: bytes < HOST_BOUND_BYTES && inputs.length < 16 ? 500 : 0,
    held: [...held, ...inputs, ...grads, ...(upstream ? [upstream] : [])],
  };
}
