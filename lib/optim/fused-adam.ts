import type { Parameter } from '../autograd/parameter.js';
import type { StateDict } from '../checkpoint/state-dict.js';
import { expectOptions } from '../runtime/arguments.js';
import { refuseInCapture } from '../runtime/capture.js';
import { disposed } from '../runtime/errors.js';
import { Resources } from '../runtime/owned.js';
import { collecting } from '../runtime/scope.js';
import { expectAtMost, strictClass } from '../runtime/strict.js';
import { refuseInGradients } from '../tensor/recording.js';
import { Tensor } from '../tensor/tensor.js';
import type { OptimizerStats } from './control.js';
import { type Distribute, replicate } from './distribution.js';
import { Engine } from './engine.js';
import { loadNamedState, type NamedParameters, namedStateOf } from './named-state.js';
import { configure, OPTIMIZER_OPTIONS, type OptimizerOptions, type ParameterGroup } from './options.js';
import { createParamGroups, type ParamGroup } from './param-groups.js';
import { PinnedParameters } from './pinned-parameters.js';
import { GROUP_SETTINGS } from './settings.js';
import { loadState, stateDictOf } from './state.js';

/**
 * Adam over any number of tensors in three launches, with float32 masters for 16-bit parameters, clipping and loss
 * scaling. In a group it starts every rank from rank 0's values and averages gradients in each step.
 */
export class FusedAdam implements Disposable {
  readonly #paramGroups: readonly ParamGroup[];
  readonly #lossScale: Tensor;
  readonly #owned = new Resources();
  readonly #parameters: PinnedParameters;
  #engine: Engine | undefined;

  constructor(parameters: readonly Parameter[] | readonly ParameterGroup[], options?: OptimizerOptions) {
    const { op, known, distribute } = this.identify();
    expectAtMost(op, 2, arguments);
    refuseInCapture(op, 'every replay would reset its state');
    refuseInGradients(op, 'it may write the values that the forward pass reads');
    const configuration = configure(op, parameters, expectOptions(op, options, known));
    const { control } = (this.#engine = this.#owned.guard(() => new Engine(configuration, distribute, this.#owned)));
    this.#parameters = this.#owned.add(new PinnedParameters(op, configuration.tensors));
    this.#lossScale = this.#owned.add(collecting(undefined, () => Tensor.sharing(control.lossScale)));
    this.#paramGroups = createParamGroups(op, configuration.groups.length, {
      get: (group, name) => control.groups.get(group, name),
      set: (setting, group, name, value) => {
        this.live(setting).control.assign(setting, group, name, value);
      },
    });
  }

  /** Each parameter group's settings. Assign them at any time, also between replays of a graph. */
  get paramGroups(): readonly ParamGroup[] {
    return this.#paramGroups;
  }

  /** Pass it to `gradients`, or to a loss, as `gradOutput`. */
  get lossScale(): Tensor {
    return this.#lossScale;
  }

  /** @internal */
  protected identify(): { op: string; known: readonly string[]; distribute: Distribute } {
    return { op: 'FusedAdam', known: OPTIMIZER_OPTIONS, distribute: replicate };
  }

  /** @internal */
  protected live(op: string): Engine {
    if (!this.#engine) throw disposed(op, 'the optimizer');
    return this.#engine;
  }

  /** Unscales, checks, clips and applies the gradients, and adjusts the loss scale. Never zeroes the gradients. */
  step(): void {
    const op = 'step';
    const engine = this.live(op);
    refuseInGradients(op, 'the gradients are written when it returns, so step after that');
    this.#parameters.expectIntact(op);
    engine.step();
  }

  /** Zeroes every gradient in one launch. */
  zeroGrad(): void {
    const op = 'zeroGrad';
    const engine = this.live(op);
    this.#parameters.expectIntact(op);
    engine.zeroGrad();
  }

  /** The counters as they are at this point of the stream. */
  stats(): Promise<OptimizerStats> {
    return this.live('stats').control.stats();
  }

  /** Views of the masters, moments, counters, loss scale and settings. */
  stateDict(): StateDict {
    return stateDictOf(this.live('stateDict'));
  }

  /** Call it before or after loading the values. In a group, every rank must load the same run before the next step. */
  loadStateDict(state: StateDict): void {
    loadState(this.#readyToLoad('loadStateDict'), state);
  }

  /** `NAME.exp_avg`, `NAME.exp_avg_sq` and `NAME.step` for each parameter, as PyTorch's Adam keeps them. */
  namedStateDict(named: NamedParameters): StateDict {
    return namedStateOf(this.live('namedStateDict'), named, () => this.stateOfAllParameters());
  }

  /** Loads what `namedStateDict` gives. Settings and the loss scale stay as they are. */
  loadNamedStateDict(named: NamedParameters, state: StateDict): void {
    loadNamedState(this.#readyToLoad('loadNamedStateDict'), named, state);
  }

  /** @internal */
  protected stateOfAllParameters(): StateDict {
    return this.stateDict();
  }

  #readyToLoad(op: string): Engine {
    const engine = this.live(op);
    refuseInGradients(op, 'it may change the loss scale that the backward pass reads');
    this.#parameters.expectIntact(op);
    return engine;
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

/** @internal */
export const STRICT_OPTIMIZER = {
  internal: ['identify', 'live'],
  sealed: Object.fromEntries([
    ...OPTIMIZER_OPTIONS.map((name) => [name, 'it is fixed when the optimizer is made'] as const),
    ...GROUP_SETTINGS.map((name) => [name, `assign paramGroups[i].${name}`] as const),
  ]),
};

strictClass(FusedAdam, STRICT_OPTIMIZER);
