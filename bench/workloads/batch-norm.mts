// SyncBatchNorm's forward and backward on one rank.
import * as ws from 'warpstep';
import { expectValues, readElements, roundingOf, sampleIndices, withTensors } from './check.mjs';
import { random, sizeOf } from './data.mjs';
import { bytesPerElement } from './reference.mjs';
import type { Workload } from './index.mjs';

/** `shape` is [N, C, H, W] in either layout. */
export interface BatchNormSpec {
  op: 'batchNorm';
  shape: number[];
  dtype: ws.DType;
  channelsLast?: boolean;
  inputOffset?: number;
}

// Forward reads x twice and writes y; backward reads x and dy twice and writes dx.
const PASSES = 8;
const EPS = 1e-5;
// Another channel is checked only while that keeps the elements read below this.
const CHECKED_ELEMENTS = 2 ** 20;

/**
 * One channel's float64 results, in a single pass because a channel can hold millions of values. They lie near 0, so
 * their raw moments are accurate.
 */
function channelReference(
  x: Float32Array,
  dy: Float32Array,
  weight: number,
  bias: number,
): { weightGrad: number; biasGrad: number; output: (i: number) => number; inputGrad: (i: number) => number } {
  let [sum, squares, biasGrad, products] = [0, 0, 0, 0];
  for (let i = 0; i < x.length; i++) {
    sum += x[i];
    squares += x[i] * x[i];
    biasGrad += dy[i];
    products += dy[i] * x[i];
  }
  const mean = sum / x.length;
  const std = Math.sqrt(squares / x.length - mean * mean + EPS);
  const weightGrad = (products - mean * biasGrad) / std;
  const norm = (i: number) => (x[i] - mean) / std;
  return {
    weightGrad,
    biasGrad,
    output: (i) => norm(i) * weight + bias,
    inputGrad: (i) => (weight * (dy[i] - (weightGrad * norm(i) + biasGrad) / x.length)) / std,
  };
}

export function batchNorm({ shape, dtype, channelsLast = false, inputOffset }: BatchNormSpec): Workload {
  const [batch, channels, height, width] = shape;
  const count = batch * height * width;
  const [x, dy] = [1, 2].map((seed) => {
    const stored = random(channelsLast ? [batch, height, width, channels] : shape, {
      dtype,
      seed,
      offset: inputOffset,
    });
    return channelsLast ? stored.permute([0, 3, 1, 2]) : stored;
  });
  // With a mean of 0, or dy independent of x, leaving out a term of the formulas would hardly show.
  ws.add(x, 0.5, { out: x });
  ws.add(dy, x, { out: dy });
  const layer = new ws.SyncBatchNorm(channels, { eps: EPS });
  const [weight, bias] = layer.parameters();
  weight.value.copyFrom(ws.randn([channels], { seed: 3 }));
  bias.value.copyFrom(ws.randn([channels], { seed: 4 }));

  function bothPasses() {
    const { output, saved } = layer.forward(x);
    return { output, inputGrad: layer.backward(dy, saved) };
  }

  function checkChannel({ output, inputGrad }: ReturnType<typeof bothPasses>, channel: number): Promise<void> {
    const of = (tensor: ws.Tensor) => tensor.slice(1, channel, channel + 1).to();
    return withTensors(
      () => ({ x: of(x), dy: of(dy), output: of(output), inputGrad: of(inputGrad) }),
      async (own) => {
        const [[w], [b], weightGrad, biasGrad] = await Promise.all(
          [weight.value, bias.value, weight.grad, bias.grad].map((tensor) => readElements(tensor, [channel])),
        );
        const expected = channelReference(await own.x.read('float32'), await own.dy.read('float32'), w, b);
        const at = sampleIndices(count, 1024);
        const [ofElement, ofSum] = [roundingOf(dtype, 1), roundingOf('float32', Math.sqrt(count))];
        const name = `channel ${channel}'s`;
        expectValues(`${name} output`, await readElements(own.output, at), at.map(expected.output), ofElement);
        expectValues(`${name} dx`, await readElements(own.inputGrad, at), at.map(expected.inputGrad), ofElement);
        expectValues(`${name} weight gradient`, weightGrad, [expected.weightGrad], ofSum);
        expectValues(`${name} bias gradient`, biasGrad, [expected.biasGrad], ofSum);
      },
    );
  }

  return {
    bytes: PASSES * sizeOf(shape) * bytesPerElement(dtype),
    run: () => {
      ws.scope(() => void bothPasses());
    },
    check: () =>
      withTensors(bothPasses, async (results) => {
        const chosen = [channels - 1, 0, channels >> 1].slice(0, Math.max(1, CHECKED_ELEMENTS / count));
        for (const channel of chosen) await checkChannel(results, channel);
      }),
    held: [layer, x, dy],
  };
}
