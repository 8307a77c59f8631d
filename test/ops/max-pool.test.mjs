import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { CHANNELS_LAST, isChannelsLast, withUpstream } from '../helpers/images.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor } from '../helpers/tensors.mjs';
import { FLOAT_DTYPES } from '../reference/cast.mjs';
import { maxPoolWinners } from '../reference/images.mjs';
import { sizeOf } from '../reference/layout.mjs';

const CASES = [
  { shape: [2, 16, 11, 14], size: 3, stride: 2, padding: 1 },
  { shape: [3, 5, 7, 9], size: 2 },
  { shape: [2, 8, 6, 5], size: 2 },
  { shape: [1, 8, 9, 8], size: [3, 2], stride: [1, 3], padding: [0, 1] },
  { shape: [2, 8, 18, 19], size: 17, stride: 1 },
  { shape: [2, 8, 5, 5], size: 1, stride: 2 },
  { shape: [0, 3, 4, 4], size: 2 },
  // NCHW in several bands: within a plane, across planes, and of rows too long for one.
  { shape: [1, 1, 71, 75], size: 3, stride: 2, padding: 1 },
  { shape: [1, 3, 67, 81], size: 2 },
  { shape: [1, 1101, 3, 4], size: 3, stride: 2, padding: 1 },
  { shape: [1, 1101, 3, 5], size: 2 },
  { shape: [1, 2, 1, 1], size: 3, stride: 2, padding: 1 },
  { shape: [1, 1, 2, 3201], size: 2 },
];

for (const dtype of FLOAT_DTYPES) {
  deviceTest(
    `${dtype}: the first of the largest wins, NaN beats all, and the winner gets the gradient`,
    async (t, device) => {
      const random = new Random(3);
      for (const { shape, ...options } of CASES) {
        // Few distinct values make ties, and whole windows of -∞.
        const draw = () =>
          random.uniform() < 0.002 ? NaN : random.pick([-Infinity, -Infinity, -Infinity, -2, 0, 1, 3]);
        const x = Array.from({ length: sizeOf(shape) }, draw);
        const expected = maxPoolWinners(x, shape, options);
        const dy = expected.winners.map(() => random.integer(-8, 9));
        const dx = x.map(() => 0);
        expected.winners.forEach((winner, i) => (dx[winner] += dy[i]));

        for (const layout of [{}, { order: CHANNELS_LAST }, { order: CHANNELS_LAST, offset: 1 }]) {
          const label = JSON.stringify({ shape, options, layout });
          const input = ws.parameter(makeTensor(x, { shape, dtype, device, ...layout }));
          const upstream = makeTensor(dy, { shape: expected.shape, dtype, device });
          const { y } = ws.gradients([input], () => {
            const y = ws.maxPool2d(input.value, options);
            return { y, loss: withUpstream(y, upstream) };
          });
          t.deepEqual(y.shape, expected.shape);
          t.true(layout.order ? isChannelsLast(y) : y.isContiguous, label);
          for (const result of [y, ws.maxPool2d(input.value, options)])
            assertSame(
              t,
              await result.read(),
              expected.winners.map((winner) => x[winner]),
              label,
            );
          assertClose(t, await input.grad.read(), dx, { dtype, label });
        }
      }
    },
  );
}

cpuTest('bad arguments are named', (t, device) => {
  const x = ws.zeros([1, 1, 4, 4], { device });
  assertInvalid(t, () => ws.maxPool2d(x), /size to be an integer from 1.*got undefined/);
  assertInvalid(t, () => ws.maxPool2d(x, { size: 5 }), /to hold a window of \[5, 5\], got shape \[1, 1, 4, 4\]/);
  assertInvalid(t, () => ws.maxPool2d(x, { size: 3, padding: 2 }), /padding to be at most half of size/);
  assertInvalid(t, () => ws.maxPool2d(x.to({ dtype: 'int32' }), { size: 2 }), /dtype of x/);
});
