// A loop that frees nothing, or runs far ahead of the device, stays within bounds.
import { fixtureResult } from '../helpers/child.mjs';
import { deviceTest } from '../helpers/devices.mjs';

// Unbounded, the loops over large tensors take 1024 MiB on the CPU and 6400 on a GPU, and the small one 400 MiB.
const LOOPS = {
  small: '100,000 small results that are never freed',
  large: 'large results that are never freed',
  scoped: 'large results that are freed while their work is still queued',
  varied: 'such results of a new size each time',
  inner: 'inner results of an expression',
  views: 'views that outlive their tensors',
  events: '100,000 events',
  streams: 'streams',
  graphs: 'graphs',
};
// The sanitizers keep freed memory for a while, and shadow all of it.
const isSanitized = /san/.test(process.env.LD_PRELOAD ?? '');

for (const [name, title] of Object.entries(LOOPS)) {
  deviceTest(`memory stays bounded in a loop of ${title}`, async (t, device) => {
    const { residentMib, reservedMib, ...rest } = await fixtureResult(t, 'runtime/forgetful.mjs', [name, device]);
    t.log({ residentMib, reservedMib });
    t.deepEqual(rest, { kept: 7, collectorIsExposed: false });
    const isLight = ['small', 'events', 'streams'].includes(name);
    t.true(reservedMib < (isLight ? 200 : device === 'cpu' ? 500 : 2000));
    if (!isSanitized) t.true(residentMib < (isLight ? 200 : 500));
  });
}
