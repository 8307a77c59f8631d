import type { AdamTableId, ListId } from '../../binding.js';
import { fuse } from '../distributed/buckets.js';
import type { Parameter } from '../autograd/parameter.js';
import { launch } from '../ops/gateway.js';
import { createAdamTable, createList } from '../ops/tables.js';
import { native } from '../runtime/addon.js';
import { expectOptions } from '../runtime/arguments.js';
import { refuseInCapture } from '../runtime/capture.js';
import { disposed } from '../runtime/errors.js';
import { type Owned, Resources } from '../runtime/owned.js';
import { collecting } from '../runtime/scope.js';
import { streamFor } from '../runtime/stream.js';
import { copy, withPlain, withTemporary } from '../tensor/copy.js';
import { tensor } from '../tensor/create.js';
import { sameShape } from '../tensor/shape.js';
import { Tensor } from '../tensor/tensor.js';
import { optionalSlot, segment, slot, type View } from '../tensor/view.js';
import { badState, shareAll, type StateDict, StateReader } from '../checkpoint/state-dict.js';
import { Control, type OptimizerStats } from './control.js';
import { type Distribution, replicate } from './distribution.js';
import { allocateState, fieldsFor, type PartState, stateKey } from './moments.js';
import {
  type Configuration,
  configure,
  OPTIMIZER_OPTIONS,
  type OptimizerOptions,
  type ParameterGroup,
} from './options.js';

const SHARD_KEY = 'shard';

/** @internal */
export interface Engine {
  configuration: Configuration;
  distribution: Distribution;
  control: Control;
  states: PartState[];
  table: Owned<AdamTableId>;
  grads: Owned<ListId>;
}

/**
 * Adam over any number of tensors in three launches, with float32 masters for 16-bit parameters, clipping and loss
 * scaling. In a group it starts every rank from rank 0's values and averages gradients in each step.
 */
export class FusedAdam implements Disposable {
  /** Set `lr` at any time, also between replays of a graph. */
  readonly paramGroups: readonly { lr: number }[];
  /** Pass it to a loss as `gradOutput`. */
  readonly lossScale: Tensor;

  readonly #owned = new Resources();
  #engine: Engine | undefined;
  #disposalsSeen = Tensor.watchedDisposals;

  constructor(parameters: readonly Parameter[] | readonly ParameterGroup[], options?: OptimizerOptions) {
    const { op, known } = this.identify();
    refuseInCapture(op, 'every replay would reset its state');
    const configuration = configure(op, parameters, expectOptions(op, options, known));
    const { control } = (this.#engine = this.#owned.guard(() => this.#build(configuration)));
    for (const watched of configuration.tensors.values()) watched.watchDisposal();
    this.lossScale = this.#owned.add(collecting(undefined, () => Tensor.sharing(control.lossScale)));
    this.paramGroups = Object.freeze(
      configuration.groups.map((_, group) =>
        Object.freeze(
          Object.defineProperty({} as { lr: number }, 'lr', {
            enumerable: true,
            get: () => control.rate(group),
            set: (lr: unknown) => {
              this.live('setting lr').control.setRate(group, lr);
            },
          }),
        ),
      ),
    );
  }

  /** @internal */
  protected identify(): { op: string; known: readonly string[] } {
    return { op: 'FusedAdam', known: OPTIMIZER_OPTIONS };
  }

  /** @internal */
  protected distribute(configuration: Configuration, owner: Resources): Distribution {
    return replicate(configuration, owner);
  }

  #build(configuration: Configuration): Engine {
    const { op, place, parameters, communicator } = configuration;
    const distribution = this.distribute(configuration, this.#owned);
    if (communicator) {
      launch(configuration, (call) => {
        fuse(
          op,
          communicator,
          'broadcast',
          parameters.map(({ value }) => value),
          {},
          call,
        )();
      });
    }
    const states = allocateState(op, place, distribution.parts, this.#owned);
    return {
      configuration,
      distribution,
      states,
      control: new Control(configuration, this.#owned),
      table: this.#owned.add(createAdamTable(op, place, states)),
      grads: this.#owned.add(
        createList(
          op,
          place,
          parameters.map(({ grad }) => ({ tensor: grad })),
        ),
      ),
    };
  }

  /** @internal */
  protected live(op: string): Engine {
    if (!this.#engine) throw disposed(op, 'the optimizer');
    return this.#engine;
  }

  #withLiveParameters(op: string): Engine {
    const engine = this.live(op);
    if (this.#disposalsSeen !== Tensor.watchedDisposals) {
      for (const [name, watched] of engine.configuration.tensors) Tensor.viewOf(op, name, watched);
      this.#disposalsSeen = Tensor.watchedDisposals;
    }
    return engine;
  }

  /** Unscales, checks, clips and applies the gradients, and adjusts the loss scale. Never zeroes the gradients. */
  step(): void {
    const op = 'step';
    const { configuration, distribution, control, table } = this.#withLiveParameters(op);
    const { place, rule, groups, maxGradNorm, growthInterval, skipNonFinite, communicator } = configuration;
    const { sharding } = distribution;
    const stream = streamFor(op, place);
    const update = (sumOfSquares?: View) => {
      native.adamOptimizerStep(
        stream,
        table.id,
        ...rule,
        groups.length,
        slot(control.groups),
        slot(control.counters),
        slot(control.lossScale),
        maxGradNorm,
        growthInterval,
        skipNonFinite,
        configuration.gatherDType !== undefined,
        slot(control.flags),
        optionalSlot(communicator?.failed),
        optionalSlot(sumOfSquares),
      );
    };
    distribution.withAveragedGradients(() => {
      if (sharding && configuration.measuresNorm) {
        withTemporary(op, place, [], 'float64', (sumOfSquares) => {
          native.adamMeasure(stream, table.id, slot(control.lossScale), slot(sumOfSquares));
          sharding.sumAcrossRanks(sumOfSquares);
          update(sumOfSquares);
        });
      } else {
        update();
      }
      sharding?.publish(control.skipFlag);
    });
  }

  /** Zeroes every gradient in one launch. */
  zeroGrad(): void {
    const { configuration, grads } = this.#withLiveParameters('zeroGrad');
    native.zeroList(streamFor('zeroGrad', configuration.place), grads.id);
  }

  /** The counters as they are at this point of the stream. */
  stats(): Promise<OptimizerStats> {
    return this.live('stats').control.stats();
  }

  /** Views of the masters, moments, counters, loss scale and learning rates. It may be loaded before or after the values. */
  stateDict(): StateDict {
    const { configuration, control, states, distribution } = this.live('stateDict');
    const identity = distribution.sharding?.identity;
    const moments = states.flatMap((state) =>
      fieldsFor(state.value.dtype).map((field) => [stateKey(state.index, field), state[field] as View] as const),
    );
    const shard = identity && tensor(identity, { dtype: 'int32', device: configuration.place.name });
    return { ...shareAll([...control.state(), ...moments]), ...(shard && { [SHARD_KEY]: shard }) };
  }

  loadStateDict(state: StateDict): void {
    const op = 'loadStateDict';
    const { configuration, control, states, distribution } = this.live(op);
    const reader = new StateReader(state);
    reader.takeVersion();
    const sharded = reader.has(SHARD_KEY);
    if (sharded) expectOwnShard(reader.takeNumbers(SHARD_KEY, [2], 'integer'), distribution.sharding?.identity);
    const loadControl = control.prepareLoad(reader);
    // A shard has this rank's parts; a full state has every parameter, of which this rank takes its parts.
    const stored = sharded ? states : configuration.parameters.map(({ value }, index) => ({ value, index }));
    const sources = new Map(
      stored.flatMap(({ value, index }) =>
        fieldsFor(value.dtype).map((field) => [
          stateKey(index, field),
          reader.take(stateKey(index, field), value.shape),
        ]),
      ),
    );
    reader.expectNothingLeft();

    for (const part of states) {
      for (const field of fieldsFor(part.value.dtype)) {
        const [target, source] = [part[field] as View, sources.get(stateKey(part.index, field)) as View];
        withPlain(op, source, source.dtype, (plain) => {
          copy(op, target, segment(plain, sharded ? 0 : part.start, target.shape));
        });
      }
    }
    loadControl();
  }

  /** Frees the optimizer's state; the parameters stay. */
  dispose(): void {
    try {
      // A graph that captured a step can outlive the optimizer.
      this.#engine?.control.stopWatchingValues();
    } finally {
      this.#engine = undefined;
      this.#owned.dispose();
    }
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

function expectOwnShard(saved: readonly number[], own: readonly number[] | undefined): void {
  if (own && sameShape(saved, own)) return;
  const describe = ([rank, worldSize]: readonly number[]) => `rank ${rank} of ${worldSize}`;
  throw badState(
    `the state is the shard of ${describe(saved)}, and this is ${own ? describe(own) : 'a FusedAdam'}; save fullStateDict() to change the world size`,
  );
}
