import assert from 'node:assert';
import type { Parameter } from '../autograd/parameter.js';
import { launch } from '../ops/gateway.js';
import { refuseInCapture, WOULD_WAIT } from '../runtime/capture.js';
import { expectAtMost, strictClass } from '../runtime/strict.js';
import { copy, fill } from '../tensor/copy.js';
import { wideOf } from '../tensor/dtype.js';
import { restride, segment, type View } from '../tensor/view.js';
import { shareAll, type StateDict } from '../checkpoint/state-dict.js';
import type { Distribute } from './distribution.js';
import { FusedAdam, STRICT_OPTIMIZER } from './fused-adam.js';
import { fieldsFor, stateKey } from './moments.js';
import { OPTIMIZER_OPTIONS, type ParameterGroup, type ShardedAdamOptions } from './options.js';
import { Shards } from './shards.js';

/**
 * FusedAdam with each rank holding 1/worldSize of the state. Its stateDict is this rank's shard, refused by any other
 * rank or world size. The `grad` tensors keep this rank's own gradients.
 */
export class ShardedAdam extends FusedAdam {
  constructor(parameters: readonly Parameter[] | readonly ParameterGroup[], options?: ShardedAdamOptions) {
    expectAtMost('ShardedAdam', 2, arguments);
    super(parameters, options);
  }

  /** @internal */
  protected override identify() {
    const distribute: Distribute = (...parts) => new Shards(...parts);
    return { op: 'ShardedAdam', known: [...OPTIMIZER_OPTIONS, 'gatherDType'], distribute };
  }

  /** @internal */
  protected override stateOfAllParameters(): StateDict {
    return this.fullStateDict();
  }

  /** Every rank calls it. The result is a copy, which loads into a FusedAdam, or a ShardedAdam of any world size. */
  fullStateDict(): StateDict {
    const op = 'fullStateDict';
    refuseInCapture(op, WOULD_WAIT);
    const { configuration, control, states, distribution } = this.live(op);
    const { place, parameters } = configuration;
    assert(distribution instanceof Shards);
    const { communicator, shares } = distribution;
    const stateOf = new Map(states.map((state) => [state.index, state]));

    return launch({ op, place }, (call) => {
      const full = new Map<string, View>(control.state().map(([key, view]) => [key, call.copyOf(view)]));
      parameters.forEach(({ value }, index) => {
        if (value.size > 0) return;
        for (const field of fieldsFor(value.dtype))
          full.set(stateKey(index, field), call.allocate(value.shape, wideOf(value.dtype)));
      });
      communicator.together(op, `of ${parameters.length} parameters`, () => {
        for (const { bucket, parts, outgoing } of shares) {
          const { dtype } = parameters[bucket.members[0].index].value;
          const own = call.allocate(outgoing.shape, wideOf(dtype));
          fill(op, own, 0);
          for (const field of fieldsFor(dtype)) {
            for (const [offset, { index, value }] of parts)
              copy(op, segment(own, offset, value.shape), stateOf.get(index)?.[field] as View);
            const all = call.allocate([bucket.size], own.dtype);
            communicator.run(op, 'allGather', own, all);
            for (const { index, offset } of bucket.members) {
              const { shape, strides } = parameters[index].value;
              full.set(stateKey(index, field), restride(all, shape, strides, offset));
            }
          }
        }
      });
      return shareAll(full);
    });
  }
}

strictClass(ShardedAdam, STRICT_OPTIMIZER);
