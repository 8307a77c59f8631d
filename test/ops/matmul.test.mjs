import fc from 'fast-check';
import * as ws from 'warpstep';
import { assertClose, assertInvalid, assertSame, summed } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { boundarySize, checkProperty, layoutOptions } from '../helpers/properties.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor, readValues } from '../helpers/tensors.mjs';
import { bytesPerElement, FLOAT_DTYPES } from '../reference/cast.mjs';
import { absolute, matmul } from '../reference/glue.mjs';

const TRANSPOSED = { order: [1, 0] };
const widerThan = (dtype) => FLOAT_DTYPES.filter((other) => bytesPerElement(other) > bytesPerElement(dtype));

/** `layouts` are those of a, b and out. Without `outDType` the op makes its own result. */
async function checkMatmul(t, { m, k, n, dtype, device, layouts = [], outDType, biasDType, accumulate = false }) {
  const random = new Random(m + k + n);
  const [a, b] = [random.values(m * k, dtype), random.values(k * n, dtype)];
  const [bias, old] = [random.values(n, biasDType), random.values(m * n, outDType)];
  const out = outDType && makeTensor(old, { shape: [m, n], dtype: outDType, device, ...layouts[2] });
  const result = ws.matmul(
    makeTensor(a, { shape: [m, k], dtype, device, ...layouts[0] }),
    makeTensor(b, { shape: [k, n], dtype, device, ...layouts[1] }),
    { out, accumulate, bias: biasDType && makeTensor(bias, { dtype: biasDType, device }) },
  );
  const total = (a, b, bias, old) =>
    matmul(a, b, { m, k, n }).map((sum, at) => sum + (biasDType ? bias[at % n] : 0) + (accumulate ? old[at] : 0));
  t.deepEqual([result.shape, result.dtype], [[m, n], outDType ?? dtype]);
  // Tensor cores truncate, so each of the k + 2 additions may lose a whole unit.
  const magnitudes = total(...[a, b, bias, old].map(absolute));
  const tolerance = summed({ dtype: result.dtype, inputs: dtype, magnitudes, roundings: k + 2 });
  const label = JSON.stringify({ m, k, n, dtype, layouts, outDType, biasDType, accumulate });
  assertClose(t, await result.read(), total(a, b, bias, old), { ...tolerance, label });
}

deviceTest('every dtype, with either factor transposed', async (t, device) => {
  for (const dtype of FLOAT_DTYPES) {
    for (const layouts of [[], [TRANSPOSED], [{}, TRANSPOSED], [TRANSPOSED, TRANSPOSED]]) {
      await checkMatmul(t, { m: 37, k: 67, n: 29, dtype, device, layouts });
      await checkMatmul(t, { m: 64, k: 32, n: 128, dtype, device, layouts });
      await checkMatmul(t, { m: 40, k: 584, n: 24, dtype, device, layouts });
      await checkMatmul(t, { m: 8, k: 2056, n: 8, dtype, device, layouts });
    }
  }
});

deviceTest('every combination of bias, accumulate and a wider out, with and without empty dims', async (t, device) => {
  const sizes = [{ m: 5, k: 9, n: 7 }, ...['m', 'k', 'n'].map((dim) => ({ m: 2, k: 3, n: 4, [dim]: 0 }))];
  for (const dtype of FLOAT_DTYPES) {
    const outs = [dtype, ...widerThan(dtype)].flatMap((outDType) => [{ outDType }, { outDType, accumulate: true }]);
    for (const out of [{}, ...outs]) {
      for (const biasDType of new Set([undefined, dtype, 'float32'])) {
        for (const size of sizes) await checkMatmul(t, { ...size, ...out, dtype, biasDType, device });
      }
    }
  }
});

deviceTest('random sizes, layouts and options', (t, device) => {
  const arbitraries = {
    m: boundarySize({ max: 129 }),
    k: boundarySize({ max: 257 }),
    n: boundarySize({ max: 129 }),
    dtype: fc.constantFrom(...FLOAT_DTYPES),
    layouts: fc.tuple(layoutOptions(2), layoutOptions(2), layoutOptions(2)),
    biased: fc.boolean(),
    accumulate: fc.boolean(),
  };
  const check = (t, { biased, ...sample }) =>
    checkMatmul(t, { ...sample, device, outDType: sample.dtype, biasDType: biased ? sample.dtype : undefined });
  return checkProperty(t, arbitraries, check, { runs: 80 });
});

deviceTest('large and long products of small integers are exact', async (t, device) => {
  const random = new Random(1);
  for (const { m, k, n } of [
    { m: 130, k: 515, n: 259 },
    { m: 3, k: 50_001, n: 5 },
  ]) {
    const [a, b] = [random.integers(m * k, 0, 8), random.integers(k * n, 0, 8)];
    const expected = matmul(a, b, { m, k, n });
    for (const dtype of ['float32', 'float16', 'bfloat16']) {
      const [left, right] = [
        ws.tensor(a, { shape: [m, k], dtype, device }),
        ws.tensor(b, { shape: [k, n], dtype, device }),
      ];
      assertSame(t, await ws.matmul(left, right, { out: ws.empty([m, n], { device }) }).read(), expected, dtype);
    }
  }
});

deviceTest('what lies beside a factor does not reach the product', async (t, device) => {
  for (const [rows, k] of [
    [5, 13],
    [8, 16],
  ]) {
    const ones = () => ws.full([40, 40], NaN, { dtype: 'float16', device }).slice(0, 0, k).slice(1, 0, rows).fill(1);
    const [tall, wide] = [ones(), ones().transpose()];
    assertSame(t, await ws.matmul(wide, tall).read(), Array(rows * rows).fill(k));
    assertSame(t, await ws.matmul(tall, wide).read(), Array(k * k).fill(rows));
  }
});

deviceTest('large 16-bit products, odd ones included, are exact, in any layout', async (t, device) => {
  const side = device === 'cpu' ? 24 : 1040;
  const random = new Random(2);
  for (const [m, k, n] of [
    [side + 1, side + 3, side + 5],
    [side + 1, side + 3, side],
    [side, side, side + 5],
    [side / 2 + 1, 77, side / 2 + 3],
    [side / 2, 72, side / 2 + 8],
  ]) {
    // Each value is a term for its row plus one for its column, so the product has a closed form.
    const [p, q, r, s, bias] = [m, k, k, n, n].map((length) => Array.from(random.integers(length, -1, 2)));
    const total = (values) => values.reduce((sum, value) => sum + value, 0);
    const [sumOfQ, sumOfR, dot] = [total(q), total(r), total(q.map((value, i) => value * r[i]))];
    const expected = (extra) =>
      Float32Array.from({ length: m * n }, (_, at) => {
        const [i, j] = [Math.floor(at / n), at % n];
        return p[i] * sumOfR + k * p[i] * s[j] + dot + sumOfQ * s[j] + extra(j);
      });
    const options = { dtype: 'float16', device };
    const matrix = (down, across, turned) =>
      turned
        ? matrix(across, down).transpose()
        : ws.add(ws.tensor(down, options).reshape([-1, 1]), ws.tensor(across, options));
    const outcomes = [
      [{}, expected(() => 0)],
      [{ bias: ws.tensor(bias, options) }, expected((j) => bias[j])],
      [{ bias: ws.tensor(bias, options), accumulate: true }, expected((j) => bias[j] + 1)],
    ];
    for (const [more, values] of outcomes) {
      const wanted = ws.tensor(values, { shape: [m, n], device });
      for (const turned of ['', 'a', 'b', 'out']) {
        const wrong = ws.scope(() => {
          const out = matrix(Array(m).fill(1), Array(n).fill(0), turned === 'out');
          ws.matmul(matrix(p, q, turned === 'a'), matrix(r, s, turned === 'b'), { out, ...more });
          return ws.sum(ws.notEqual(out, wanted).to({ dtype: 'float32' }));
        });
        t.is(await wrong.item(), 0, `${m}×${k}×${n}, turned: ${turned}, with ${Object.keys(more)}`);
      }
    }
  }
});

deviceTest('float16 partial sums may pass 65504 on the way to a small result', async (t, device) => {
  const k = 16_384;
  const signed = Array.from({ length: k }, (_, index) => (index < k / 2 ? 1024 : -1024)).with(0, 1025);
  const options = { dtype: 'float16', device };
  const product = ws.matmul(ws.tensor([signed], options).expand([8, k]), ws.full([k, 8], 1, options));
  assertSame(t, await product.read(), Array(64).fill(1));
});

deviceTest('float32 factors keep all their bits', async (t, device) => {
  const [size, value] = [128, 1 + 2 ** -15];
  const product = ws.matmul(ws.full([size, size], value, { device }), ws.full([size, size], 1, { device }));
  assertSame(t, await product.read(), Array(size * size).fill(size * value));
});

deviceTest('a may have leading dims, and out may be a factor or hold NaN beforehand', async (t, device) => {
  const square = ws.tensor([1, 2, 3, 4], { shape: [2, 2], device });
  const stacked = ws.matmul(square.expand([3, 2, 2]), square, { out: ws.full([3, 2, 2], NaN, { device }) });
  t.deepEqual(await readValues(stacked), Array(3).fill([7, 10, 15, 22]).flat());
  t.is(ws.matmul(square, square, { out: square, accumulate: true }), square);
  t.deepEqual(await readValues(square), [8, 12, 18, 26]);
});

deviceTest('bad arguments are named', (t, device) => {
  const of = (shape, dtype) => ws.zeros(shape, { dtype, device });
  const [a, b] = [of([2, 3]), of([3, 4])];
  for (const [call, message] of [
    [() => ws.matmul(a, a), /^matmul: expected the shape of b to be \[3, N\], got \[2, 3\]/],
    [() => ws.matmul(of([3]), b), /^matmul: expected the shape of a .*, got \[3\]/],
    [() => ws.matmul(a, of([3, 4], 'float16')), /dtype of b to be float32, got 'float16'/],
    [() => ws.matmul(of([2, 3], 'int32'), b), /dtype of a .*, got 'int32'/],
    [() => ws.matmul(a, b, { bias: of([3]) }), /shape of bias to be \[4\], got \[3\]/],
    [() => ws.matmul(a, b, { out: a }), /shape of out to be \[2, 4\], got \[2, 3\]/],
    [() => ws.matmul(a, b, { out: of([2, 4], 'float16') }), /dtype of out .*, got 'float16'/],
    [() => ws.matmul(a, b, { accumulate: true }), /accumulate needs an out/],
    [() => ws.matmul(a, b, { transposeB: true }), /unknown option 'transposeB'/],
  ]) {
    assertInvalid(t, call, message);
  }
});
