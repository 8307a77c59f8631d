// Reads an optimizer's arguments.
import type { Parameter } from '../autograd/parameter.js';
import type { Communicator } from '../distributed/communicator.js';
import { type GroupOption, resolveGroup } from '../distributed/process-group.js';
import {
  ADAM_OPTIONS,
  type AdamOptions,
  expectRule,
  expectSettings,
  type Rule,
  SETTING_OPTIONS,
  type Settings,
  StepArrays,
} from './settings.js';
import { Operands } from '../ops/operands.js';
import {
  COUNT,
  expectArray,
  expectBoolean,
  expectChoice,
  expectNumber,
  expectObject,
  expectOptions,
  type Range,
} from '../runtime/arguments.js';
import type { Place } from '../runtime/device.js';
import { invalid, unexpected } from '../runtime/errors.js';
import { FLOATS } from '../tensor/dtype.js';
import type { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';

export interface ParameterGroup extends Pick<AdamOptions, 'lr' | 'betas' | 'eps' | 'weightDecay'> {
  parameters: readonly Parameter[];
}

export interface OptimizerOptions extends AdamOptions, GroupOption {
  /** Clips the global L2 norm of the unscaled gradients. */
  maxGradNorm?: number;
  /**
   * What gradients arrive multiplied by: 1, a fixed number, or adjusted on the device. A dynamic scale starts at 65536,
   * halves on a skipped step and doubles after 2000 clean ones.
   */
  lossScale?: number | 'dynamic' | { initial?: number; growthInterval?: number };
  /** true: a step with a non-finite gradient changes nothing. */
  skipNonFinite?: boolean;
}

export interface ShardedAdamOptions extends OptimizerOptions {
  /** What new 16-bit values travel as; every rank, the owner too, gets the rounded value. Wider parameters travel whole. */
  gatherDType?: 'float8_e5m2';
}

export const OPTIMIZER_OPTIONS = [...ADAM_OPTIONS, 'group', 'maxGradNorm', 'lossScale', 'skipNonFinite'];
export const SCALES: Range = { words: 'a number from 2^-126 to 2^126', has: (x) => x >= 2 ** -126 && x <= 2 ** 126 };
const NORMS: Range = { words: 'a number above 0', has: (x) => x > 0 };

export interface Optimized {
  value: View;
  grad: View;
  group: number;
}

export interface Configuration {
  op: string;
  place: Place;
  communicator: Communicator | undefined;
  parameters: Optimized[];
  /** Every value and gradient, by the name that messages give it. */
  tensors: Map<string, Tensor>;
  groups: Settings[];
  rule: Rule;
  maxGradNorm: number;
  skipNonFinite: boolean;
  /** Whether a step needs the gradients' norm. */
  measuresNorm: boolean;
  gatherDType: 'float8_e5m2' | undefined;
  initialScale: number;
  /** 0 for a fixed loss scale. */
  growthInterval: number;
}

function readLossScale(op: string, lossScale: OptimizerOptions['lossScale'] = 1) {
  if (typeof lossScale === 'number')
    return { initialScale: expectNumber(op, 'lossScale', lossScale, SCALES), growthInterval: 0 };
  if (lossScale !== 'dynamic' && typeof lossScale !== 'object')
    throw unexpected(op, 'lossScale', "a number, 'dynamic' or an object", lossScale);
  const chosen = expectOptions(
    op,
    lossScale === 'dynamic' ? undefined : lossScale,
    ['initial', 'growthInterval'],
    'lossScale',
  );
  return {
    initialScale: expectNumber(op, 'lossScale.initial', chosen.initial, SCALES, 65536),
    growthInterval: expectNumber(op, 'lossScale.growthInterval', chosen.growthInterval, COUNT, 2000),
  };
}

export function configure(
  op: string,
  given: readonly Parameter[] | readonly ParameterGroup[],
  options: ShardedAdamOptions,
): Configuration {
  const defaults = expectSettings(op, options);
  const { communicator } = resolveGroup(op, options.group);
  const items = expectArray<Parameter | ParameterGroup>(op, 'parameters', given);
  const grouped = items.length > 0 && 'parameters' in expectObject(op, 'parameters[0]', items[0]);
  const groups = (grouped ? items : [{ parameters: items }]) as readonly ParameterGroup[];

  const arrays = new StepArrays(new Operands(op, communicator?.place));
  const tensors = new Map<string, Tensor>();
  const parameters = groups.flatMap((group, index) => {
    const list = grouped ? `parameters[${index}].parameters` : 'parameters';
    expectOptions(
      op,
      expectObject(op, `parameters[${index}]`, group),
      ['parameters', ...SETTING_OPTIONS],
      `parameters[${index}]`,
    );
    return expectArray(op, list, group.parameters).map((parameter, i) => {
      const name = `${list}[${i}]`;
      const { value, grad } = expectObject(op, name, parameter);
      const setting = SETTING_OPTIONS.find((key) => key in parameter);
      if (setting)
        throw invalid(op, `${name} has ${setting}, which belongs to a group: { parameters: [...], ${setting} }`);
      tensors.set(`${name}.value`, value).set(`${name}.grad`, grad);
      const view = arrays.add('written', `${name}.value`, value, FLOATS);
      return { value: view, grad: arrays.add('read', `${name}.grad`, grad, FLOATS, view.shape), group: index };
    });
  });
  if (parameters.length === 0) throw invalid(op, 'expected at least one parameter, got none');
  arrays.expectSeparate();

  const scaling = readLossScale(op, options.lossScale);
  const skipNonFinite = expectBoolean(op, 'skipNonFinite', options.skipNonFinite, true);
  if (scaling.growthInterval > 0 && !skipNonFinite)
    throw invalid(op, 'a dynamic lossScale needs skipNonFinite, since it is found by overflowing');
  const maxGradNorm = expectNumber(op, 'maxGradNorm', options.maxGradNorm, NORMS, Infinity);
  expectChoice(op, 'gatherDType', options.gatherDType, ['float8_e5m2'], 'float8_e5m2');
  return {
    op,
    place: arrays.operands.place,
    communicator,
    parameters,
    tensors,
    groups: groups.map((group, index) => expectSettings(op, group, defaults, `parameters[${index}].`)),
    rule: expectRule(op, options),
    maxGradNorm,
    measuresNorm: skipNonFinite || maxGradNorm < Infinity,
    gatherDType: options.gatherDType,
    skipNonFinite,
    ...scaling,
  };
}
