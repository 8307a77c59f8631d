import { fixtureResult, runFixture } from '../helpers/child.mjs';
import { deviceTest } from '../helpers/devices.mjs';

const FIXTURE = 'runtime/workers.mjs';

deviceTest('four workers train at once, each getting the main thread’s result', async (t, device) => {
  const { main, workers } = await fixtureResult(t, FIXTURE, ['four', device]);
  t.true(main > 0);
  t.deepEqual(workers, [main, main, main, main]);
});

deviceTest('workers may be terminated mid-step, mid-read and mid-capture', async (t, device) => {
  const { before, ...rest } = await fixtureResult(t, FIXTURE, ['terminate', device]);
  t.true(before > 0);
  t.deepEqual(rest, { exitCodes: [1, 1, 1, 1], after: before, inNewWorker: before });
});

deviceTest('a worker’s faults and memory are its own, and one that it never took is its error', async (t, device) => {
  t.deepEqual(await fixtureResult(t, FIXTURE, ['separate', device]), {
    code: 'ERR_INVALID_ARGUMENT',
    value: 3,
    allocatedBytes: 4,
  });
});

deviceTest('a worker may start, train and end while this thread captures', async (t, device) => {
  t.is(await fixtureResult(t, FIXTURE, ['endInCapture', device]), 5);
});

deviceTest('the process may exit while workers are busy', async (t, device) => {
  t.deepEqual(await runFixture(FIXTURE, ['exitUnderneath', device]), { code: 7, signal: null, stdout: '', stderr: '' });
});
