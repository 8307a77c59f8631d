// Tensors too large for the host: one block of values repeated, built and checked on the device.
import * as ws from 'warpstep';

const SLAB_ELEMENTS = 2 ** 26;

function forEachSlab(tensor, period, use) {
  const rows = tensor.reshape([-1, period]);
  const step = Math.ceil(SLAB_ELEMENTS / period);
  for (let start = 0; start < rows.shape[0]; start += step)
    ws.scope(() => void use(rows.slice(0, start, start + step)));
}

/** `block` over and over, filling `shape`. An index that wraps at 2^32 shows unless its length is a power of 2. */
export function periodic(block, shape, options) {
  const tensor = ws.empty(shape, options);
  const source = ws.tensor(Float64Array.from(block), options);
  forEachSlab(tensor, block.length, (slab) => slab.copyFrom(source));
  return tensor;
}

/** Every repeat in the tensor is within atol + rtol·|block| of `block`. It works in float32, so rtol is above 2^-22. */
export function assertPeriodic(t, tensor, block, { rtol = 0, atol, label }) {
  const { device } = tensor;
  const [excess] = ws.scope(() => {
    const each = (change) => ws.tensor(Float32Array.from(block, change), { device });
    const negated = each((value) => -value);
    const weights = each((value) => 1 / (atol + rtol * Math.abs(value)));
    const total = ws.zeros([], { device });
    forEachSlab(tensor, block.length, (slab) => {
      const error = slab.to({ dtype: 'float32' });
      const inPlace = { out: error };
      ws.mul(ws.add(error, negated, inPlace), weights, inPlace);
      // relu(error² - 1) is 0 within the tolerance, and passes a NaN on.
      ws.relu(ws.add(ws.mul(error, error, inPlace), -1, inPlace), inPlace);
      ws.sum(error, { out: total, accumulate: true });
    });
    return total.readSync();
  });
  t.is(excess, 0, label);
}
