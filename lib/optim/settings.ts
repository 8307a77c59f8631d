// What the optimizers and apex's single steps check alike.
import { expectBoolean, expectChoice, expectNumber, NON_NEGATIVE, type Range } from '../runtime/arguments.js';
import { codesOf } from '../runtime/enums.js';
import { unexpected } from '../runtime/errors.js';

export interface AdamOptions {
  /**
   * The learning rate.
   * @defaultValue 1e-3
   */
  lr?: number;
  /**
   * How slowly the first and the second moment forget.
   * @defaultValue [0.9, 0.999]
   */
  betas?: readonly [number, number];
  /**
   * Added to the denominator of each update.
   * @defaultValue 1e-8
   */
  eps?: number;
  /**
   * Pulls values toward 0, in the way that `variant` says.
   * @defaultValue 0
   */
  weightDecay?: number;
  /**
   * The update rule. 'adamw' and 'adam' are PyTorch's; the other two are apex's modes 1 and 0.
   * @defaultValue 'adamw'
   */
  variant?: 'adamw' | 'adam' | 'apex' | 'apexEpsInsideSqrt';
  /**
   * Makes up for the moments' start at 0.
   * @defaultValue true
   */
  biasCorrection?: boolean;
}

const NUMERIC_SETTINGS = ['lr', 'betas', 'eps', 'weightDecay'] as const;
export const GROUP_SETTINGS = [...NUMERIC_SETTINGS, 'frozen'] as const;
export const ADAM_OPTIONS = [...NUMERIC_SETTINGS, 'variant', 'biasCorrection'];

const VARIANTS = ['adamw', 'adam', 'apex', 'apexEpsInsideSqrt'] as const;
const VARIANT_CODES = codesOf('AdamVariant', VARIANTS);
export const BETA: Range = { words: 'a number of at least 0 and below 1', has: (x) => x >= 0 && x < 1 };

export type Setting = (typeof GROUP_SETTINGS)[number];
export type GroupSettings = Required<Pick<AdamOptions, (typeof NUMERIC_SETTINGS)[number]>> & { frozen: boolean };
export const DEFAULT_SETTINGS: GroupSettings = {
  lr: 1e-3,
  betas: [0.9, 0.999],
  eps: 1e-8,
  weightDecay: 0,
  frozen: false,
};

export function expectSetting(op: string, setting: Setting, value: unknown, prefix = ''): GroupSettings[Setting] {
  const name = prefix + setting;
  if (setting === 'frozen') return expectBoolean(op, name, value);
  if (setting !== 'betas') return expectNumber(op, name, value, NON_NEGATIVE);
  if (!Array.isArray(value) || value.length !== 2) throw unexpected(op, name, 'two numbers', value);
  return [expectNumber(op, `${name}[0]`, value[0], BETA), expectNumber(op, `${name}[1]`, value[1], BETA)];
}

export function expectSettings(
  op: string,
  given: Partial<GroupSettings>,
  defaults = DEFAULT_SETTINGS,
  prefix = '',
): GroupSettings {
  const settings: Record<Setting, unknown> = { ...defaults };
  for (const name of GROUP_SETTINGS)
    if (given[name] !== undefined) settings[name] = expectSetting(op, name, given[name], prefix);
  return settings as GroupSettings;
}

export type Rule = [variant: number, biasCorrection: boolean];

export function expectRule(op: string, options: Pick<AdamOptions, 'variant' | 'biasCorrection'>): Rule {
  return [
    VARIANT_CODES[expectChoice(op, 'variant', options.variant, VARIANTS, 'adamw')],
    expectBoolean(op, 'biasCorrection', options.biasCorrection, true),
  ];
}
