// SyncBatchNorm on the tape.
import type { Gradient } from '../autograd/gradient.js';
import type { Node } from '../autograd/node.js';
import { ChannelLayout } from '../ops/batch-norm/channels.js';
import { launch } from '../ops/gateway.js';
import { fill } from '../tensor/copy.js';
import type { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';
import { backwardPass, type Kept, type Mode } from './batch-norm-passes.js';

const OP = 'SyncBatchNorm.backward';

interface Destination {
  out: View | undefined;
  accumulate: boolean;
}

function withDestination(gradient: Gradient | undefined, use: (destination: Destination) => void): void {
  if (!gradient) use({ out: undefined, accumulate: false });
  gradient?.writeView((out, accumulate) => {
    use({ out, accumulate });
  });
}

/** The kernel writes both tables or adds to both, so one that starts afresh beside one that does not is zeroed. */
function withTables(
  weight: Gradient | undefined,
  bias: Gradient | undefined,
  use: (tables: { weight: View | undefined; bias: View | undefined; accumulate: boolean }) => void,
): void {
  withDestination(weight, (first) => {
    withDestination(bias, (second) => {
      const accumulate = first.accumulate || second.accumulate;
      for (const table of [first, second]) if (table.out && accumulate && !table.accumulate) fill(OP, table.out, 0);
      use({ weight: first.out, bias: second.out, accumulate });
    });
  });
}

export function deriveBatchNorm(
  node: Node,
  output: Tensor,
  args: Record<'x' | 'residual' | 'weight' | 'bias', View | undefined>,
  kept: Kept,
  mode: Mode,
): void {
  const [x, residual, weight, bias] = [args.x, args.residual, args.weight, args.bias].map((view) =>
    node.gradientOf(view),
  );
  node.save('x', kept.input);
  node.save('the statistics', kept.statistics);
  if (kept.mask) node.save('the mask', kept.mask);
  const layout = new ChannelLayout(kept.input);
  node.derive(output, (upstream) => {
    launch({ op: OP, place: upstream.place }, (call) => {
      let results!: ReturnType<typeof backwardPass>;
      withTables(weight, bias, (tables) => {
        results = backwardPass(call, layout, upstream.terms(), kept, mode, { input: x !== undefined, ...tables });
        call.finish();
      });
      if (results.inputGrad) x?.addView(results.inputGrad);
      residual?.addView(results.residualGrad);
    });
  });
}
