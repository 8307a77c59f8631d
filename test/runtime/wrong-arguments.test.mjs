// Seeded random calls with wrong arguments: a WarpstepError or a result, never a crash.
import { fixtureResult } from '../helpers/child.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { runsFactor, seed } from '../helpers/properties.mjs';

const ROUNDS = Math.ceil(100 * runsFactor);
// Spoiled calls read memory that nothing has written. Filled with one byte, it cannot change what a seed does.
const env = { GLIBC_TUNABLES: 'glibc.malloc.perturb=165:glibc.malloc.tcache_count=0' };

async function fuzz(t, fixture, device) {
  const result = await fixtureResult(t, `runtime/${fixture}`, [device, seed, ROUNDS], { env });
  t.deepEqual(result.foreignErrors, {});
  t.true(result.stillWorks);
  t.true(result.refused > ROUNDS && result.accepted > ROUNDS, 'some spoiled calls are refused and some get through');
  return result;
}

deviceTest('the public API survives', async (t, device) => {
  const { untouched } = await fuzz(t, 'fuzz-api.mjs', device);
  // fromPointer trusts its caller. A new export belongs in valid-calls.mjs.
  t.deepEqual(untouched, ['WarpstepError', 'fromPointer']);
});

deviceTest('the raw binding survives', async (t, device) => {
  const { intercepted } = await fuzz(t, 'fuzz-binding.mjs', device);
  const kernels = ['copy', 'matmul', 'sigmoidFocalLoss', 'batchNormInputGradient', 'adamOptimizerStep', 'replayGraph'];
  const missed = kernels.filter((name) => !intercepted.includes(name));
  t.deepEqual(missed, []);
});
