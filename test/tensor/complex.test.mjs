import * as ws from 'warpstep';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { Random } from '../helpers/random.mjs';
import { makeTensor, readValues } from '../helpers/tensors.mjs';
import { castValues, DTYPES } from '../reference/cast.mjs';
import { permute } from '../reference/layout.mjs';

const sample = (device) => ws.tensor([1, 2, 3, 4], { dtype: 'complex64', device });
const floatsOf = async (x) => Array.from(await x.read());
const conjugate = ([re, im]) => [re, -im];

deviceTest('complex64 takes flat or nested re/im pairs', async (t, device) => {
  const nested = ws.tensor([[[1, 2]], [[3, 4]]], { dtype: 'complex64', device });
  t.deepEqual([sample(device).shape, nested.shape], [[2], [2, 1]]);
  t.deepEqual(await floatsOf(nested), [1, 2, 3, 4]);
});

deviceTest('imag of conj of [1+2i, 3+4i] is [-2, -4]', async (t, device) => {
  t.deepEqual(await floatsOf(sample(device).conj().imag()), [-2, -4]);
});

deviceTest('conj, real and imag are lazy views', async (t, device) => {
  const z = sample(device);
  const views = [z.conj(), z.conj().conj(), z.real(), z.conj().real(), z.imag(), z.conj().imag().slice(0, 1)];
  z.write([5, 6, 7, 8]);
  const expected = [[5, -6, 7, -8], [5, 6, 7, 8], [5, 7], [5, 7], [6, 8], [-8]];
  t.deepEqual(await Promise.all(views.map(floatsOf)), expected);
  t.deepEqual(new Float32Array((await z.conj().bytes()).buffer), Float32Array.of(5, -6, 7, -8));
});

deviceTest('writes honour the lazy flags', async (t, device) => {
  for (const [change, expected] of [
    [(z) => z.conj().write([5, 6, 7, 8]), [5, -6, 7, -8]],
    [(z) => z.conj().imag().write([5, 6]), [1, -5, 3, -6]],
    [(z) => z.conj().imag().fill(9), [1, -9, 3, -9]],
    [(z) => z.real().fill(9), [9, 2, 9, 4]],
    [(z) => z.copyFrom(z.conj()), [1, -2, 3, -4]],
    [(z) => z.conj().copyFrom(z), [1, -2, 3, -4]],
    [(z) => z.conj().copyFrom(z.conj()), [1, 2, 3, 4]],
    [(z) => z.real().copyFrom(z.conj().imag()), [-2, 2, -4, 4]],
    [(z) => z.copyFrom(z.imag()), [2, 0, 4, 0]],
    [(z) => ws.add(z.real(), z.conj().imag(), { out: z.conj().imag() }), [1, 1, 3, 1]],
  ]) {
    const z = sample(device);
    change(z);
    t.deepEqual(await floatsOf(z), expected, String(change));
  }
});

deviceTest('the lazy flags hold on every path of copy', async (t, device) => {
  const shape = [67, 130];
  const values = new Random(1).values(67 * 130, 'complex64');
  const flagged = (z, conjugated) => (conjugated ? z.conj() : z);
  for (const layout of [{}, { offset: 1 }, { padding: 2 }, { order: [1, 0] }, { step: 2 }]) {
    const source = makeTensor(values, { shape, dtype: 'complex64', device, ...layout });
    for (const flags of [1, 2, 3]) {
      const destination = ws.empty(shape, { dtype: 'complex64', device });
      flagged(destination, flags & 1).copyFrom(flagged(source, flags & 2));
      const expected = flags === 3 ? values : values.map(conjugate);
      assertSame(t, await readValues(destination), expected, `${JSON.stringify(layout)}, flags ${flags}`);
    }
    const negated = values.map(([, im]) => -im);
    assertSame(t, await source.conj().imag().transpose().read(), permute(negated, shape, [1, 0]));
  }
});

deviceTest('a lazily negated view is negated before it is cast', async (t, device) => {
  const negated = ws.tensor([1, 2.5, 3, -4, 5, 0], { dtype: 'complex64', device }).conj().imag();
  for (const dtype of DTYPES) {
    assertSame(t, await readValues(negated.to({ dtype })), castValues([-2.5, 4, -0], dtype), dtype);
  }
});

deviceTest('other ops see through a lazily negated view', async (t, device) => {
  const negated = sample(device).conj().imag();
  t.is(await ws.sum(negated).item(), -6);
  t.is(await ws.argmax(negated).item(), 0);
  t.deepEqual(await floatsOf(ws.mul(negated, negated.slice(0, 1))), [8, 16]);
});

deviceTest('real tensors have conj and real but no imag, and a lazy view has no bits', async (t, device) => {
  const x = ws.tensor([1, 2], { device });
  t.deepEqual(await floatsOf(x.conj().real()), [1, 2]);
  assertInvalid(t, () => x.imag(), /imag: .*complex64, got 'float32'/);
  assertInvalid(t, () => sample(device).conj().view('int64'), /lazily conjugated/);
  assertInvalid(t, () => sample(device).conj().imag().view('int32'), /lazily conjugated or negated/);
});

gpuTest('the lazy flags hold between devices', async (t, gpu) => {
  for (const [from, to] of [
    ['cpu', gpu],
    [gpu, 'cpu'],
  ]) {
    t.deepEqual(await floatsOf(sample(from).conj().to({ device: to })), [1, -2, 3, -4]);
    t.deepEqual(await floatsOf(sample(from).conj().imag().to({ device: to })), [-2, -4]);
    const z = sample(to);
    z.conj().copyFrom(sample(from));
    t.deepEqual(await floatsOf(z), [1, -2, 3, -4]);
  }
});
