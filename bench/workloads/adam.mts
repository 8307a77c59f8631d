// One FusedAdam step: float32 throughout, or mixed (float16 values and gradients, clipping and a dynamic loss scale).
import * as ws from 'warpstep';
import { expectValues, readElements, roundingOf, sampleIndices, withTensors } from './check.mjs';
import { random } from './data.mjs';
import { type AdamState, adamUpdate, clipFactor } from './reference.mjs';
import type { Workload } from './index.mjs';

/** Offsets are in elements: `inputOffset` moves the gradients and `outputOffset` the values. */
export interface AdamSpec {
  op: 'adam';
  sizes: number[];
  mixed?: boolean;
  skipNonFinite?: boolean;
  inputOffset?: number;
  outputOffset?: number;
}

const RULE = { lr: 1e-3, weightDecay: 0.01 };
const GRAD_STD = 1e-3;
const MAX_GRAD_NORM = 1;
const LOSS_SCALE = 65536;
const CHECKED_STEPS = 2;

export function adam({ sizes, mixed = false, skipNonFinite = true, inputOffset, outputOffset }: AdamSpec): Workload {
  const dtype = mixed ? 'float16' : 'float32';
  const scale = mixed ? LOSS_SCALE : 1;
  const elements = sizes.reduce((total, size) => total + size);
  const parameters = sizes.map((size, i) => ({
    value: random([size], { dtype, seed: 2 * i, std: 0.02, offset: outputOffset }),
    grad: random([size], { dtype, seed: 2 * i + 1, std: GRAD_STD * scale, offset: inputOffset }),
  }));
  const optimizer = new ws.FusedAdam(parameters, {
    ...RULE,
    skipNonFinite,
    ...(mixed && { maxGradNorm: MAX_GRAD_NORM, lossScale: { initial: LOSS_SCALE } }),
  });

  async function checkedGradScale() {
    if (!mixed) return 1;
    const { gradNorm = NaN } = await optimizer.stats();
    // Reading every gradient would take longer than the benchmark. The norm of n normal values has a relative
    // deviation of 1/√(2n); this allows six.
    const tolerance = (norm: number) => (6 * norm) / Math.sqrt(2 * elements);
    expectValues('the gradient norm', [gradNorm], [GRAD_STD * Math.sqrt(elements)], tolerance);
    return scale / clipFactor(gradNorm, MAX_GRAD_NORM);
  }

  async function check() {
    const samples = await Promise.all(
      sampleIndices(sizes.length, 6).map(async (index) => {
        const at = sampleIndices(sizes[index], 512);
        const { value, grad } = parameters[index];
        return { index, at, value: await readElements(value, at), grad: await readElements(grad, at) };
      }),
    );
    for (let step = 0; step < CHECKED_STEPS; step++) optimizer.step();
    const gradScale = await checkedGradScale();
    await withTensors(optimizer.stateDict.bind(optimizer), async (state) => {
      for (const { index, at, value, grad } of samples) {
        let expected: AdamState = { value, m: at.map(() => 0), v: at.map(() => 0) };
        for (let step = 1; step <= CHECKED_STEPS; step++)
          expected = adamUpdate({ ...expected, grad }, { ...RULE, step, gradScale });
        const [m, v] = ['exp_avg', 'exp_avg_sq'].map((key) => state[`state.${index}.${key}`]);
        expectValues(`m of tensor ${index}`, await readElements(m, at), expected.m, roundingOf('float32'));
        expectValues(`v of tensor ${index}`, await readElements(v, at), expected.v, roundingOf('float32'));
        const stepped = await readElements(parameters[index].value, at);
        expectValues(`tensor ${index}`, stepped, expected.value, roundingOf(dtype, RULE.lr));
      }
    });
  }

  return {
    bytes: (mixed ? 30 : 28) * elements,
    run: () => {
      optimizer.step();
    },
    check,
    // A skipped step would be a fast one.
    checkAfterTiming: async () => {
      expectValues('skipped steps', [(await optimizer.stats()).skippedSteps], [0]);
    },
    held: [optimizer, ...parameters.flatMap(({ value, grad }) => [value, grad])],
  };
}
