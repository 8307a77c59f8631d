// One float16 training step of the Fashion-MNIST example on random images, picking the batch's rows included.
import * as ws from 'warpstep';
import { CLASSES, PIXELS } from '../../examples/fashion-mnist/dataset.mjs';
import { createNetwork, trainer } from '../../examples/fashion-mnist/network.mjs';
import { expectValues, roundingOf, withTensors } from './check.mjs';
import { random, randomLabels } from './data.mjs';
import { softmaxFocal } from './reference.mjs';
import type { Workload } from './index.mjs';

/** `shape` is [batch]. */
export interface ExampleSpec {
  op: 'example';
  shape: number[];
}

const STEPS_TO_LEARN = 20;

export function example({ shape: [batch] }: ExampleSpec): Workload {
  const network = createNetwork({ dtype: 'float16' });
  const optimizer = new ws.FusedAdam(network.parameters(), { lr: 1e-3, lossScale: 'dynamic' });
  const images = random([8 * batch, PIXELS], { dtype: 'float16', seed: 10 });
  const labels = randomLabels(8 * batch, CLASSES, 'uint8');
  const rows = ws.tensor(Int32Array.from({ length: batch }, (_, i) => 8 * i));
  const train = trainer(network, optimizer);
  const step = () => train(ws.indexSelect(images, rows), ws.indexSelect(labels, rows));
  const run = () => {
    ws.scope(() => void step());
  };

  const check = () =>
    withTensors(
      () => {
        const logits = network.forward(ws.indexSelect(images, rows));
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

  return { run, check, warmUpCalls: 3000, held: [optimizer, network, images, labels, rows] };
}
