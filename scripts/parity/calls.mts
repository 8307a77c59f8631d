// The calls of the benchmark sweep at small sizes: every op with its gradient, in each dtype and layout.
import { callCases } from '../../bench/sweep/calls.mjs';
import { tensorSpecsIn } from '../../bench/workloads/arguments.mjs';
import { type CallSpec, prepareCall } from '../../bench/workloads/call.mjs';
import { type Case, prefixed } from './case.mjs';

const SEED = 1;
/** Random draws differ between libraries. The others return nothing; kernels.mts covers Adam and casts. */
const LEFT_OUT = /^(randn?|dropout|fill|copyMany|checkFinite)$|adamStep/i;

const isCompared = ({ callee, args }: CallSpec) =>
  !LEFT_OUT.test(callee) && !tensorSpecsIn(args).some(({ bad }) => bad);

function compute(name: string, spec: CallSpec): Case {
  try {
    const { inputs, outputs, grads, upstream, run } = prepareCall(spec);
    run();
    const tensors = { ...prefixed('input', inputs), ...prefixed('output', outputs), ...prefixed('grad', grads) };
    return { name, kind: 'call', settings: spec, tensors: { ...tensors, ...(upstream && { upstream }) } };
  } catch (error) {
    return { name, kind: 'threw', settings: { message: String(error) }, tensors: {} };
  }
}

/** A call's case with a gradient has its forward results too, so the one without is skipped. */
export function computeCalls(size: 'tiny' | 'small'): Case[] {
  const all = callCases(size, SEED);
  return all
    .filter(({ spec }, i) => isCompared(spec) && all.at(i + 1)?.spec.args !== spec.args)
    .map(({ name, spec }) => compute(name, spec));
}
