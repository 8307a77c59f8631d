import type { NormalizerArguments } from '../../binding/batch-norm.js';
import type { Communicator } from '../distributed/communicator.js';
import { type GroupOption, resolveGroup } from '../distributed/process-group.js';
import type { Parameter } from '../autograd/parameter.js';
import { ChannelLayout, CHANNELS, CORRECTION_ROWS, MOMENT_ROWS, STATISTICS_ROWS } from '../ops/batch-norm/channels.js';
import { launch } from '../ops/gateway.js';
import { type Launch } from '../ops/launch.js';
import { Operands } from '../ops/operands.js';
import { native } from '../runtime/addon.js';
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
import { disposed, unexpected } from '../runtime/errors.js';
import { Resources } from '../runtime/owned.js';
import { collecting } from '../runtime/scope.js';
import { copy } from '../tensor/copy.js';
import { full } from '../tensor/create.js';
import { type DType, WIDE_FLOATS } from '../tensor/dtype.js';
import { Tensor } from '../tensor/tensor.js';
import { optionalSlot, slot, type View } from '../tensor/view.js';
import { shareAll, type StateDict, StateReader, VERSION_KEY } from '../checkpoint/state-dict.js';

/** What one forward call keeps for its backward: ordinary tensors that follow scopes. The input must not change in between. */
export interface BatchNormSaved {
  readonly input: Tensor;
  readonly statistics: Tensor;
}

export interface SyncBatchNormOptions extends GroupOption {
  /** 1e-5 */
  eps?: number;
  /** 0.1; null for a cumulative average */
  momentum?: number | null;
  /** true */
  affine?: boolean;
  /** Fused into forward and backward. */
  activation?: 'relu';
  /** Of parameters and statistics: 'float32' */
  dtype?: 'float32' | 'float64';
  /** The group's device, or else the default one. */
  device?: Device;
}

const CUMULATIVE = -1;
/** The statistics of forward calls in evaluation mode, whose backward needs no other rank. */
const evaluated = new WeakSet<object>();

/** Batch norm over the batches of all ranks joined, however uneven. On one rank it is ordinary batch norm. */
export class SyncBatchNorm implements Disposable {
  /** In evaluation mode (false) it uses the running statistics and no communication. */
  training = true;
  readonly weight: Parameter | undefined;
  readonly bias: Parameter | undefined;
  readonly runningMean: Tensor;
  readonly runningVar: Tensor;

  readonly #channels: number;
  readonly #place: Place;
  readonly #eps: number;
  readonly #momentum: number;
  readonly #relu: boolean;
  readonly #communicator: Communicator | undefined;
  readonly #batches: Tensor;
  readonly #owned = new Resources();

  constructor(channels: number, options?: SyncBatchNormOptions) {
    const op = 'SyncBatchNorm';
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
    this.#communicator = communicator;
    this.#place = placeOf(op, chosen.device ?? groupPlace?.name);
    if (communicator && communicator.place !== this.#place)
      throw unexpected(op, 'device', `the group's, ${communicator.place.name}`, chosen.device);

    const state = (value: number, shape = [channels], as: DType = dtype) =>
      this.#owned.guard(() =>
        this.#owned.add(collecting(undefined, () => full(shape, value, { dtype: as, device: this.#place.name }))),
      );
    this.weight = affine ? { value: state(1), grad: state(0) } : undefined;
    this.bias = affine ? { value: state(0), grad: state(0) } : undefined;
    this.runningMean = state(0);
    this.runningVar = state(1);
    this.#batches = state(0, [], 'int64');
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

  #table(operands: Operands, name: string, tensor: Tensor | undefined): View | undefined {
    return tensor && operands.written(name, tensor, WIDE_FLOATS, [this.#channels]);
  }

  /** x is [N, C, ...]; the output keeps its memory layout (channels-last is a permuted view). */
  forward(x: Tensor): { output: Tensor; saved: BatchNormSaved } {
    const operands = this.#operands('SyncBatchNorm.forward');
    const layout = this.#layout(operands, 'x', x);
    const training = expectBoolean(operands.op, 'training', this.training);
    const [weight, bias] = [
      this.#table(operands, 'weight', this.weight?.value),
      this.#table(operands, 'bias', this.bias?.value),
    ];
    const [mean, variance] = [
      this.#table(operands, 'runningMean', this.runningMean),
      this.#table(operands, 'runningVar', this.runningVar),
    ];
    const batches = training ? operands.tensor('the batch count', this.#batches) : undefined;

    return launch(operands, (call) => {
      const input = call.input(layout.view, layout.strides);
      const output = call.allocate(input.shape, input.dtype, layout.strides);
      const statistics = layout.table(call, STATISTICS_ROWS);
      const gain = call.input(weight);
      const shift = call.input(bias);
      const normalizer = (): NormalizerArguments => [
        optionalSlot(gain),
        optionalSlot(shift),
        optionalSlot(mean),
        optionalSlot(variance),
        optionalSlot(batches),
        this.#eps,
        this.#momentum,
        slot(statistics),
      ];
      if (training && !this.#communicator) {
        native.batchNormForwardAlone(...layout.on(call), slot(input), slot(output), this.#relu, ...normalizer());
      } else {
        if (training && this.#communicator) {
          const gathered = this.#gatherMoments(call, this.#communicator, layout, input);
          const { worldSize, failed } = this.#communicator;
          native.batchNormTrainTogether(...layout.on(call), worldSize, slot(gathered), slot(failed), ...normalizer());
        } else {
          native.batchNormEvaluate(...layout.on(call), ...normalizer());
          evaluated.add(statistics.storage);
        }
        native.batchNormOutput(
          ...layout.on(call),
          slot(input),
          slot(statistics),
          true,
          this.#relu,
          slot(output),
          optionalSlot(batches),
        );
      }
      return {
        output: Tensor.sharing(output),
        saved: { input: Tensor.sharing(input), statistics: Tensor.sharing(statistics) },
      };
    });
  }

  #gatherMoments(call: Launch, communicator: Communicator, layout: ChannelLayout, input: View): View {
    const moments = call.allocate([MOMENT_ROWS, this.#channels], 'float64');
    const gathered = call.allocate([communicator.worldSize, ...moments.shape], 'float64');
    native.batchNormMoments(...layout.on(call), slot(input), slot(moments));
    communicator.together(call.op, `of ${this.#channels} channels`, () => {
      communicator.run(call.op, 'allGather', moments, gathered);
    });
    return gathered;
  }

  /** Returns the input's gradient and writes (or adds to) this rank's parameter gradients. Works after an evaluation forward too. */
  backward(gradOutput: Tensor, saved: BatchNormSaved, options?: { accumulate?: boolean }): Tensor {
    const op = 'SyncBatchNorm.backward';
    const operands = this.#operands(op);
    const layout = this.#layout(operands, 'saved.input', expectObject(op, 'saved', saved).input);
    const kept = operands.tensor(
      'saved.statistics',
      saved.statistics,
      [layout.wide],
      [STATISTICS_ROWS, this.#channels],
    );
    const upstream = operands.tensor('gradOutput', gradOutput, [layout.view.dtype], layout.view.shape);
    const accumulate = expectBoolean(op, 'accumulate', expectOptions(op, options, ['accumulate']).accumulate, false);
    const grads = [
      this.#table(operands, 'weight.grad', this.weight?.grad),
      this.#table(operands, 'bias.grad', this.bias?.grad),
    ];

    return launch(operands, (call) => {
      const [dy, x, statistics] = [
        call.input(upstream, layout.strides),
        call.input(layout.view, layout.strides),
        call.input(kept),
      ];
      const [weightGrad, biasGrad] = grads.map((grad) => call.output(grad, { preserve: accumulate }));
      const dx = call.allocate(x.shape, x.dtype, layout.strides);
      const corrections = layout.table(call, CORRECTION_ROWS);
      const communicator = evaluated.has(kept.storage) ? undefined : this.#communicator;
      const inputs = () => [...layout.on(call), slot(dy), slot(x), this.#relu] as const;
      const parameterGrads = () => [optionalSlot(weightGrad), optionalSlot(biasGrad), accumulate] as const;
      if (communicator) {
        communicator.together(op, `of ${this.#channels} channels in ${layout.wide}`, () => {
          native.batchNormGradientSums(...inputs(), ...parameterGrads(), slot(statistics), slot(corrections));
          communicator.run(op, 'allReduce', corrections, corrections);
        });
        native.batchNormInputGradient(...inputs(), slot(statistics), slot(corrections), slot(dx));
      } else {
        native.batchNormBackwardAlone(...inputs(), slot(statistics), slot(corrections), slot(dx), ...parameterGrads());
      }
      return Tensor.sharing(dx);
    });
  }

  #state(op: string): [string, View][] {
    const operands = this.#operands(op);
    const tensors = {
      weight: this.weight?.value,
      bias: this.bias?.value,
      running_mean: this.runningMean,
      running_var: this.runningVar,
      num_batches_tracked: this.#batches,
    };
    return Object.entries(tensors).flatMap(([key, tensor]) => (tensor ? [[key, operands.written(key, tensor)]] : []));
  }

  /** Views of the parameters and running statistics, under PyTorch's keys. */
  stateDict(): StateDict {
    return shareAll(this.#state('stateDict'));
  }

  loadStateDict(state: StateDict): void {
    const op = 'loadStateDict';
    const own = this.#state(op);
    const reader = new StateReader(state);
    // PyTorch's keys alone are version 1.
    if (reader.has(VERSION_KEY)) reader.takeVersion();
    const sources = own.map(([key, view]) =>
      reader.take(key, view.shape, view.dtype === 'int64' ? 'integer' : 'float'),
    );
    reader.expectNothingLeft();
    launch({ op, place: this.#place }, (call) => {
      // The state may be views of this layer's own tensors.
      const copies = sources.map((source) => call.copyOf(source));
      for (const [i, [, view]] of own.entries()) copy(op, view, copies[i]);
    });
  }

  /** Frees the parameters and running statistics. */
  dispose(): void {
    this.#owned.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}
