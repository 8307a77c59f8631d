// One float16 training step of the Fashion-MNIST example on random images, picking the batch's rows included.
import * as ws from 'warpstep';
import { CLASSES, PIXELS } from '../../examples/fashion-mnist/dataset.mjs';
import { Network } from '../../examples/fashion-mnist/network.mjs';
import { expectValues, roundingOf, withTensors } from './check.mjs';
import { random, randomLabels } from './data.mjs';
import { softmaxFocal } from './reference.mjs';

/** @typedef {{ op: 'example', shape: number[] }} ExampleSpec `shape` is [batch]. */

const STEPS_TO_LEARN = 20;

/** @type {(spec: ExampleSpec) => import('./index.mjs').Workload} */
export function example({ shape: [batch] }) {
  const network = new Network({ dtype: 'float16' });
  const optimizer = new ws.FusedAdam(network.parameters(), { lr: 1e-3, lossScale: 'dynamic' });
  const images = random([8 * batch, PIXELS], { dtype: 'float16', seed: 10 });
  const labels = randomLabels(8 * batch, CLASSES, 'uint8');
  const rows = ws.tensor(Int32Array.from({ length: batch }, (_, i) => 8 * i));
  const step = () => network.train(optimizer, ws.indexSelect(images, rows), ws.indexSelect(labels, rows));
  const run = () => ws.scope(() => void step());

  const check = () =>
    withTensors(
      () => {
        const { logits } = network.forward(ws.indexSelect(images, rows));
        const first = step();
        for (let i = 0; i < STEPS_TO_LEARN; i++) run();
        return { logits, targets: ws.indexSelect(labels, rows), first, last: step() };
      },
      async ({ logits, targets, first, last }) => {
        const expected = softmaxFocal(await logits.read('float64'), await targets.read('float64'), CLASSES, {});
        const [before, after] = [await first.item(), await last.item()];
        expectValues('the first loss', [before], expected.loss, roundingOf('float32'));
        if (!(after < before / 2))
          throw new Error(`${STEPS_TO_LEARN} steps on one batch took the loss only from ${before} to ${after}`);
      },
    );

  const dense = [...network.weights, network.bias].flatMap(({ value, grad }) => [value, grad]);
  return { run, check, warmUpCalls: 3000, held: [optimizer, ...network.norms, ...dense, images, labels, rows] };
}
