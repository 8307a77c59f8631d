// Reads an optimizer's arguments.
import type { Parameter } from '../autograd/parameter.js';
import type { Communicator } from '../distributed/communicator.js';
import { type GroupOption, resolveGroup } from '../distributed/process-group.js';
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
import type { View } from '../tensor/view.js';
import type { ParameterTensor } from './pinned-parameters.js';
import {
  ADAM_OPTIONS,
  type AdamOptions,
  expectRule,
  expectSettings,
  GROUP_SETTINGS,
  type GroupSettings,
  type Rule,
} from './settings.js';
import { StepArrays } from './step-arrays.js';

export interface ParameterGroup extends Pick<AdamOptions, 'lr' | 'betas' | 'eps' | 'weightDecay'> {
  parameters: readonly Parameter[];
  /**
   * Starts the group frozen: steps leave it alone until `paramGroups[i].frozen` is set to false.
   * @defaultValue false
   */
  frozen?: boolean;
}

export interface OptimizerOptions extends AdamOptions, GroupOption {
  /**
   * Clips the global L2 norm of the unscaled gradients.
   * @defaultValue Infinity
   */
  maxGradNorm?: number;
  /**
   * What gradients arrive multiplied by: a fixed number, or one that is adjusted on the device. A dynamic scale starts
   * at 65536, halves when gradients overflow and doubles after 2000 clean steps. Bad batches do not wear it down.
   * @defaultValue 1
   */
  lossScale?: number | 'dynamic' | { initial?: number; growthInterval?: number };
  /**
   * Makes a step with a gradient that is not finite change nothing.
   * @defaultValue true
   */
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
  name: string;
  value: View;
  grad: View;
  group: number;
  /** Where it is first listed in its group. */
  position: number;
}

export interface Configuration {
  op: string;
  place: Place;
  communicator: Communicator | undefined;
  parameters: Optimized[];
  /** Every value and gradient, as it was listed. */
  tensors: ParameterTensor[];
  groups: GroupSettings[];
  /** What ranks must agree on, beside each group's settings. */
  fixedOptions: Record<string, unknown>;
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

function addGroup(
  arrays: StepArrays<Optimized>,
  list: string,
  parameters: readonly Parameter[],
  group: number,
): ParameterTensor[] {
  const { op } = arrays.operands;
  return expectArray(op, list, parameters).flatMap((parameter, position): ParameterTensor[] => {
    const name = `${list}[${position}]`;
    const { value, grad } = expectObject(op, name, parameter);
    const setting = GROUP_SETTINGS.find((key) => key in parameter);
    if (setting)
      throw invalid(op, `${name} has ${setting}, which belongs to a group: { parameters: [...], ${setting} }`);
    const counted = arrays.add({ ...arrays.parameter(name, value, grad), name, group, position });
    if (counted.group !== group)
      throw invalid(op, `${name} is ${counted.name} again, and a parameter can have only one group's settings`);
    return [
      { name: `${name}.value`, parameter, key: 'value', tensor: value },
      { name: `${name}.grad`, parameter, key: 'grad', tensor: grad },
    ];
  });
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

  const arrays = new StepArrays<Optimized>(new Operands(op, communicator?.place));
  const tensors = groups.flatMap((group, index) => {
    const name = `parameters[${index}]`;
    expectOptions(op, expectObject(op, name, group), ['parameters', ...GROUP_SETTINGS], name);
    return addGroup(arrays, grouped ? `${name}.parameters` : 'parameters', group.parameters, index);
  });
  const parameters = arrays.entries;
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
    fixedOptions: {
      variant: options.variant ?? 'adamw',
      biasCorrection: options.biasCorrection ?? true,
      maxGradNorm,
      skipNonFinite,
      lossScale: scaling.initialScale,
      growthInterval: scaling.growthInterval,
      'groups starting at': groups.map((_, index) => parameters.findIndex(({ group }) => group === index)),
    },
    groups: groups.map((group, index) => expectSettings(op, group, defaults, `parameters[${index}].`)),
    rule: expectRule(op, options),
    maxGradNorm,
    measuresNorm: skipNonFinite || maxGradNorm < Infinity,
    gatherDType: options.gatherDType,
    skipNonFinite,
    ...scaling,
  };
}
