// What a group refuses rather than ignores.
import * as ws from 'warpstep';
import { assertInvalid, assertRejects } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';

async function worldOfOne(t, device) {
  const group = await ws.initProcessGroup({ worldSize: 1, device });
  t.teardown(() => group.close());
  return group;
}

deviceTest('groups, save and load refuse a stray argument', async (t, device) => {
  const [group, x, path] = [await worldOfOne(t, device), ws.zeros([2], { device }), checkpointPath(t)];
  for (const call of [
    ...['allGather', 'allReduce', 'reduceScatter', 'broadcast'].map((name) => () => group[name](x, {}, 'stray')),
    () => group.barrier('stray'),
    () => group.split(0, 'stray'),
    () => group.close('stray'),
    () => ws.initProcessGroup({ worldSize: 1, device }, 'stray'),
    () => ws.save(path, { x }, {}, 'stray'),
    () => ws.load(path, {}, 'stray'),
  ])
    await assertRejects(t, call, 'ERR_INVALID_ARGUMENT', /got 'stray' as argument/);
});

deviceTest('assigning to a group throws, in sloppy code too', async (t, device) => {
  const group = await worldOfOne(t, device);
  const assign = new Function('object', 'key', 'object[key] = 3');
  for (const key of ['rank', 'worldSize', 'device', 'stream', 'timeoutMs'])
    assertInvalid(t, () => assign(group, key), RegExp(key));
  t.like(group, { rank: 0, worldSize: 1, device });
});

deviceTest('a collective with no gradient refuses a tensor that needs one, and changes nothing', async (t, device) => {
  const [group, weight] = [await worldOfOne(t, device), ws.parameter(ws.full([2], 3, { device }))];
  for (const collective of [
    (x) => group.allReduce(x),
    (x) => group.allReduce([ws.zeros([1], { device }), x]),
    (x) => group.broadcast(x),
    (x) => group.reduceScatter(x, { op: 'max' }),
    (x) => group.allGather(x, { out: ws.zeros([2], { device }) }),
  ]) {
    const lossOf = (x) => () => (collective(x()), ws.sum(weight.value));
    for (const x of [() => weight.value, () => ws.mul(weight.value, 2)])
      assertInvalid(t, () => ws.gradients([weight], lossOf(x)), /gradient/);
  }
  t.deepEqual([...(await weight.value.read())], [3, 3]);
});
