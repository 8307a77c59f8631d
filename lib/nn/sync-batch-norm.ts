import type { Parameter } from '../autograd/parameter.js';
import { copyState, shareAll, type StateDict, StateReader, VERSION_KEY } from '../checkpoint/state-dict.js';
import { Agreement } from '../distributed/agreement.js';
import { type GroupOption, resolveGroup } from '../distributed/process-group.js';
import { ChannelLayout, CHANNELS, STATISTICS_ROWS } from '../ops/batch-norm/channels.js';
import { launch } from '../ops/gateway.js';
import { Operands } from '../ops/operands.js';
import {
  expectBoolean,
  expectChoice,
  expectNumber,
  expectObject,
  expectOptions,
  FRACTION,
  NON_NEGATIVE,
} from '../runtime/arguments.js';
import { refuseInCapture } from '../runtime/capture.js';
import { type Device, type Place, placeOf } from '../runtime/device.js';
import { disposed, invalid, unexpected } from '../runtime/errors.js';
import { Resources } from '../runtime/owned.js';
import { type OpResults, results } from '../runtime/results.js';
import { collecting } from '../runtime/scope.js';
import { expectAtMost, strictClass } from '../runtime/strict.js';
import { copy } from '../tensor/copy.js';
import { full } from '../tensor/create.js';
import { type DType, WIDE_FLOATS } from '../tensor/dtype.js';
import { refuseInGradients } from '../tensor/recording.js';
import { Tensor } from '../tensor/tensor.js';
import { VersionStamp } from '../tensor/versions.js';
import type { View } from '../tensor/view.js';
import { deriveBatchNorm } from './batch-norm-gradient.js';
import { backwardPass, forwardPass, type Kept, type Mode, type Ranks } from './batch-norm-passes.js';

/** What one forward call keeps for its backward: ordinary tensors that follow scopes. */
export interface BatchNormSaved {
  readonly input: Tensor;
  readonly statistics: Tensor;
  /** Only with a residual and a ReLU. */
  readonly mask?: Tensor;
}

export interface SyncBatchNormOptions extends GroupOption {
  /** Added to the variance. @defaultValue 1e-5 */
  eps?: number;
  /** A batch's share of the running statistics; `null` for a cumulative average. @defaultValue 0.1 */
  momentum?: number | null;
  /** Whether it has a weight and a bias. @defaultValue true */
  affine?: boolean;
  /** Fused into forward and backward. */
  activation?: 'relu';
  /** Of parameters and statistics. @defaultValue 'float32' */
  dtype?: 'float32' | 'float64';
  /** The group's device, or else the default one. */
  device?: Device;
}

const CUMULATIVE = -1;
const FORWARD_OPTIONS = ['residual'];
const BACKWARD_OPTIONS = ['accumulate', 'residualGrad'];
const SAVED_KEYS = ['input', 'statistics', 'mask'] as const;

/** Noted on the storage of its statistics. */
class ForwardCall {
  /** In the order of SAVED_KEYS. */
  readonly stamps: (VersionStamp | undefined)[];

  constructor(
    readonly layer: SyncBatchNorm,
    readonly mode: Mode,
    readonly kept: Kept,
  ) {
    this.stamps = SAVED_KEYS.map((key) => kept[key] && new VersionStamp(kept[key].storage));
  }
}

/** Batch norm over the batches of all ranks joined, however uneven. On one rank it is ordinary batch norm. */
export class SyncBatchNorm implements Disposable {
  #training = true;
  readonly #weight: Parameter | undefined;
  readonly #bias: Parameter | undefined;
  readonly #runningMean: Tensor;
  readonly #runningVar: Tensor;
  readonly #channels: number;
  readonly #place: Place;
  readonly #eps: number;
  readonly #momentum: number;
  readonly #relu: boolean;
  readonly #ranks: Ranks | undefined;
  readonly #batches: Tensor;
  readonly #owned = new Resources();

  constructor(channels: number, options?: SyncBatchNormOptions) {
    const op = 'SyncBatchNorm';
    expectAtMost(op, 2, arguments);
    refuseInCapture(op, 'every replay would reset its state');
    const chosen = expectOptions(op, options, ['eps', 'momentum', 'affine', 'activation', 'dtype', 'device', 'group']);
    this.#channels = expectNumber(op, 'channels', channels, CHANNELS);
    this.#eps = expectNumber(op, 'eps', chosen.eps, NON_NEGATIVE, 1e-5);
    this.#momentum =
      chosen.momentum === null ? CUMULATIVE : expectNumber(op, 'momentum', chosen.momentum, FRACTION, 0.1);
    this.#relu = chosen.activation !== undefined;
    expectChoice(op, 'activation', chosen.activation, ['relu'], 'relu');
    const affine = expectBoolean(op, 'affine', chosen.affine, true);
    const dtype = expectChoice(op, 'dtype', chosen.dtype, WIDE_FLOATS, 'float32');
    const { communicator, place: groupPlace } = resolveGroup(op, chosen.group);
    this.#place = placeOf(op, chosen.device ?? groupPlace?.name);
    if (communicator && communicator.place !== this.#place)
      throw unexpected(op, 'device', `the group's, ${communicator.place.name}`, chosen.device);

    const state = (value: number, shape = [channels], as: DType = dtype) =>
      this.#owned.guard(() =>
        this.#owned.add(collecting(undefined, () => full(shape, value, { dtype: as, device: this.#place.name }))),
      );
    this.#weight = affine ? { value: state(1), grad: state(0) } : undefined;
    this.#bias = affine ? { value: state(0), grad: state(0) } : undefined;
    this.#runningMean = state(0);
    this.#runningVar = state(1);
    this.#batches = state(0, [], 'int64');
    if (!communicator) return;
    const agreement = new Agreement(
      communicator,
      this.#state(op).map(([, view]) => view),
    );
    const settings = { eps: this.eps, momentum: this.momentum, affine, activation: chosen.activation, dtype };
    for (const [name, value] of Object.entries(settings)) agreement.set(name, value);
    this.#ranks = { communicator, agreement };
  }

  /** In evaluation mode (false) it uses the running statistics and no communication. */
  get training(): boolean {
    return this.#training;
  }

  set training(value: boolean) {
    this.#training = expectBoolean('SyncBatchNorm', 'training', value);
  }

  get weight(): Parameter | undefined {
    return this.#weight;
  }

  get bias(): Parameter | undefined {
    return this.#bias;
  }

  get eps(): number {
    return this.#eps;
  }

  get momentum(): number | null {
    return this.#momentum === CUMULATIVE ? null : this.#momentum;
  }

  get runningMean(): Tensor {
    return this.#runningMean;
  }

  get runningVar(): Tensor {
    return this.#runningVar;
  }

  /** Weight and bias, for an optimizer; none without `affine`. */
  parameters(): Parameter[] {
    return [this.weight, this.bias].filter((parameter) => parameter !== undefined);
  }

  #operands(op: string): Operands {
    if (this.#batches.isDisposed) throw disposed(op, 'the layer');
    return new Operands(op, this.#place);
  }

  #layout(operands: Operands, name: string, x: unknown): ChannelLayout {
    const layout = ChannelLayout.of(operands, name, x);
    if (layout.channels !== this.#channels)
      throw unexpected(operands.op, `the shape of ${name}`, `[N, ${this.#channels}, ...]`, layout.view.shape);
    return layout;
  }

  /**
   * activation(norm(x) + residual), in one pass. x is [N, C, ...], and the output keeps its memory layout (channels-last
   * is a permuted view).
   */
  forward(
    x: Tensor,
    options?: { residual?: Tensor },
  ): { output: Tensor; saved: BatchNormSaved & OpResults } & OpResults {
    const op = 'SyncBatchNorm.forward';
    const operands = this.#operands(op);
    const layout = this.#layout(operands, 'x', x);
    const { dtype, shape } = layout.view;
    const residual = operands.optional(
      'residual',
      expectOptions(op, options, FORWARD_OPTIONS).residual,
      [dtype],
      shape,
    );
    const training = this.#training;
    const table = [this.#channels];
    const access = training ? 'updated' : 'tensor';
    const layer = {
      weight: this.#weight && operands.tensor('weight', this.#weight.value, WIDE_FLOATS, table),
      bias: this.#bias && operands.tensor('bias', this.#bias.value, WIDE_FLOATS, table),
      runningMean: operands[access]('runningMean', this.#runningMean),
      runningVar: operands[access]('runningVar', this.#runningVar),
      batches: training ? operands.updated('the batch count', this.#batches) : undefined,
      eps: this.#eps,
      momentum: this.#momentum,
    };
    const mode = { relu: this.#relu, residual: !!residual, ranks: training ? this.#ranks : undefined };

    let kept: Kept;
    return launch(
      operands,
      (call) => {
        const { output, input, statistics, mask } = forwardPass(call, layout, residual, mode, layer);
        kept = { input, statistics, mask };
        statistics.storage.note = new ForwardCall(this, mode, kept);
        const saved = { input: Tensor.sharing(input), statistics: Tensor.sharing(statistics) };
        const all = mask ? { ...saved, mask: Tensor.sharing(mask) } : saved;
        return results({ output: Tensor.sharing(output), saved: results(all) });
      },
      (node, { output }) => {
        deriveBatchNorm(node, output, { x: layout.view, residual, weight: layer.weight, bias: layer.bias }, kept, mode);
      },
    );
  }

  #forwardCallOf(operands: Operands, saved: BatchNormSaved): ForwardCall {
    const { op } = operands;
    const statistics = operands.tensor('saved.statistics', saved.statistics, WIDE_FLOATS, [
      STATISTICS_ROWS,
      this.#channels,
    ]);
    const forward = statistics.storage.note;
    const foreign = () =>
      invalid(op, "expected saved to be what one call of this layer's forward returned, got another");
    if (!(forward instanceof ForwardCall) || forward.layer !== this) throw foreign();
    SAVED_KEYS.forEach((key, index) => {
      const kept = forward.kept[key];
      if (kept && Tensor.viewOf(op, `saved.${key}`, saved[key]) !== kept) throw foreign();
      if (forward.stamps[index]?.isStale)
        throw invalid(op, `expected saved.${key} to be unchanged since forward, got one that was written in place`);
    });
    return forward;
  }

  /**
   * Returns the input's gradient, and writes (or with `accumulate` adds to) this rank's parameter gradients. A
   * residual's gradient is written to `residualGrad`. It works after a forward call in evaluation mode too.
   */
  backward(
    gradOutput: Tensor,
    saved: BatchNormSaved,
    options?: { accumulate?: boolean; residualGrad?: Tensor },
  ): Tensor {
    const op = 'SyncBatchNorm.backward';
    const operands = this.#operands(op);
    const layout = this.#layout(operands, 'saved.input', expectObject(op, 'saved', saved).input);
    const { kept, mode } = this.#forwardCallOf(operands, saved);
    const { dtype, shape } = layout.view;
    const upstream = operands.tensor('gradOutput', gradOutput, [dtype], shape);
    const chosen = expectOptions(op, options, BACKWARD_OPTIONS);
    if (chosen.residualGrad !== undefined && !mode.residual)
      throw invalid(op, 'expected no residualGrad after a forward call without a residual, got one');
    const table = [this.#channels];
    const wanted = {
      input: true,
      accumulate: expectBoolean(op, 'accumulate', chosen.accumulate, false),
      weight: this.#weight && operands.written('weight.grad', this.#weight.grad, WIDE_FLOATS, table),
      bias: this.#bias && operands.written('bias.grad', this.#bias.grad, WIDE_FLOATS, table),
    };
    const residualOut = operands.optionalWritten('residualGrad', chosen.residualGrad, [dtype], shape);

    return launch(operands, (call) => {
      const { inputGrad, residualGrad } = backwardPass(call, layout, [upstream], kept, mode, wanted);
      if (residualOut) copy(op, residualOut, residualGrad);
      return Tensor.sharing(inputGrad as View);
    });
  }

  #state(op: string): [string, View][] {
    this.#operands(op);
    const tensors = {
      weight: this.weight?.value,
      bias: this.bias?.value,
      running_mean: this.runningMean,
      running_var: this.runningVar,
      num_batches_tracked: this.#batches,
    };
    return Object.entries(tensors).flatMap(([key, tensor]) => (tensor ? [[key, Tensor.viewOf(op, key, tensor)]] : []));
  }

  /** Views of the parameters and running statistics, under PyTorch's keys. */
  stateDict(): StateDict {
    return shareAll(this.#state('stateDict'));
  }

  loadStateDict(state: StateDict): void {
    const op = 'loadStateDict';
    refuseInGradients(op, 'it writes the parameters');
    const reader = new StateReader(state);
    // Many published weights lack the count, which then stays as it is.
    const own = this.#state(op).filter(([key]) => key !== 'num_batches_tracked' || reader.has(key));
    // PyTorch's keys alone are version 1.
    if (reader.has(VERSION_KEY)) reader.takeVersion();
    const sources = own.map(([key, view]) =>
      reader.take(key, view.shape, view.dtype === 'int64' ? 'integer' : 'float'),
    );
    reader.expectNothingLeft();
    copyState(
      op,
      own.map(([, view], i) => [view, sources[i]] as const),
    );
  }

  /** Frees the parameters and running statistics. */
  dispose(): void {
    this.#owned.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

const FIXED = 'it is an option of the constructor';
strictClass(SyncBatchNorm, { sealed: { affine: FIXED, activation: FIXED } });
