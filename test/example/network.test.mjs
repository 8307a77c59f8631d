// The example's step on the tape, beside the same network with its backward pass written out.
import * as ws from 'warpstep';
import { loadCheckpoint } from '../../examples/fashion-mnist/checkpoint.mjs';
import { createNetwork, trainer } from '../../examples/fashion-mnist/network.mjs';
import { HandWritten } from '../fixtures/example/hand-written.mjs';
import { assertClose, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { checkpointPath } from '../helpers/files.mjs';
import { launchesOf } from '../helpers/launches.mjs';

function bothNetworks(placement) {
  const network = createNetwork(placement);
  const optimizer = new ws.FusedAdam(network.parameters(), { lr: 1e-3, lossScale: 256 });
  const images = ws.randn([16, 784], { ...placement, seed: 7 });
  const batch = [images, ws.argmax(images.slice(1, 0, 10))];
  return { network, optimizer, train: trainer(network, optimizer), written: new HandWritten(placement), batch };
}

deviceTest('a step launches what the hand-written one does, and nothing more', (t, device) => {
  const { train, written, batch } = bothNetworks({ dtype: 'float16', device });
  const launches = (step) => {
    step();
    return launchesOf(step).sort();
  };
  const expected = launches(() => written.step(...batch));
  t.is(expected.filter((name) => name === 'matmul').length, 8);
  t.deepEqual(
    launches(() => train(...batch)),
    expected,
  );
});

for (const dtype of ['float32', 'float16']) {
  deviceTest(`a ${dtype} checkpoint in the first layout resumes, optimizer state included`, async (t, device) => {
    const { network, optimizer, train, written, batch } = bothNetworks({ dtype, device });
    for (let step = 0; step < 3; step++) written.step(...batch);
    const path = checkpointPath(t);
    await written.save(path, 3);
    t.is(await loadCheckpoint(path, network, optimizer), 3);
    t.like(await optimizer.stats(), { steps: 3 });

    const oldOrder = ['0.weight', '2.weight', '4.weight', '4.bias', '1.weight', '1.bias', '3.weight', '3.bias'];
    const newOrder = [...network.namedParameters().keys()];
    const [actual, expected] = [optimizer.stateDict(), written.optimizer.stateDict()];
    const keys = Object.keys(expected).filter((key) => key.startsWith('state.'));
    t.is(keys.length, dtype === 'float16' ? 20 : 16);
    for (const key of keys) {
      const [, position, field] = key.split('.');
      const loaded = actual[`state.${newOrder.indexOf(oldOrder[position])}.${field}`];
      assertSame(t, await (position < 3 ? loaded.transpose() : loaded).read(), await expected[key].read(), key);
    }
    assertSame(t, await network.layers[3].runningVar.read(), await written.norms[1].runningVar.read());
    // The second loss depends on the step that the loaded moments give.
    for (let step = 0; step < 2; step++) {
      const losses = [await train(...batch).item(), await written.step(...batch).item()];
      assertClose(t, [losses[0]], [losses[1]], { rtol: dtype === 'float16' ? 2e-2 : 1e-4 });
    }
  });
}
