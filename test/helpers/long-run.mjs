import { fixtureResult } from './child.mjs';

const MIB = 2 ** 20;

/** Trains for `steps` steps in a fresh process, and compares its memory after the first quarter and at the end. */
export async function assertFlatMemory(t, device, steps) {
  const { early, late } = await fixtureResult(t, 'runtime/long-run.mjs', [device, steps], {
    nodeOptions: ['--expose-gc'],
  });
  t.log({ early, late });
  t.true(late.loss >= 0 && early.loss >= 0, 'the losses are numbers');
  t.deepEqual(late.device, early.device);
  // The allocators of V8 and libc move by a few MiB on their own.
  t.true(late.heapUsed - early.heapUsed < MIB, 'the JavaScript heap is flat');
  t.true(late.rss - early.rss < 16 * MIB, 'resident memory is flat');
}
