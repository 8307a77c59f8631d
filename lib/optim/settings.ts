// What the optimizers and apex's single steps check alike.
import { expectBoolean, expectChoice, expectNumber, NON_NEGATIVE, type Range } from '../runtime/arguments.js';
import { codesOf } from '../runtime/enums.js';
import { invalid, show, unexpected } from '../runtime/errors.js';
import { type DType } from '../tensor/dtype.js';
import { findOverlap } from '../tensor/overlap.js';
import type { Shape } from '../tensor/shape.js';
import { isPlain, type View } from '../tensor/view.js';
import type { Operands } from '../ops/operands.js';

export interface AdamOptions {
  /** 1e-3 */
  lr?: number;
  /** [0.9, 0.999] */
  betas?: readonly [number, number];
  /** 1e-8 */
  eps?: number;
  /** 0 */
  weightDecay?: number;
  /** 'adamw' and 'adam' are PyTorch's; the other two are apex's modes 1 and 0. 'adamw' unless told. */
  variant?: 'adamw' | 'adam' | 'apex' | 'apexEpsInsideSqrt';
  /** true */
  biasCorrection?: boolean;
}

export const SETTING_OPTIONS = ['lr', 'betas', 'eps', 'weightDecay'];
export const ADAM_OPTIONS = [...SETTING_OPTIONS, 'variant', 'biasCorrection'];

const VARIANTS = ['adamw', 'adam', 'apex', 'apexEpsInsideSqrt'] as const;
const VARIANT_CODES = codesOf('AdamVariant', VARIANTS);
const BETA: Range = { words: 'a number of at least 0 and below 1', has: (x) => x >= 0 && x < 1 };

export type Settings = Required<Pick<AdamOptions, 'lr' | 'betas' | 'eps' | 'weightDecay'>>;
export const DEFAULT_SETTINGS: Settings = { lr: 1e-3, betas: [0.9, 0.999], eps: 1e-8, weightDecay: 0 };

export function expectSettings(
  op: string,
  options: Partial<Settings>,
  defaults = DEFAULT_SETTINGS,
  prefix = '',
): Settings {
  const { betas = defaults.betas } = options;
  if (!Array.isArray(betas) || (betas as unknown[]).length !== 2)
    throw unexpected(op, `${prefix}betas`, 'two numbers', betas);
  return {
    lr: expectNumber(op, `${prefix}lr`, options.lr, NON_NEGATIVE, defaults.lr),
    betas: [
      expectNumber(op, `${prefix}betas[0]`, betas[0], BETA),
      expectNumber(op, `${prefix}betas[1]`, betas[1], BETA),
    ],
    eps: expectNumber(op, `${prefix}eps`, options.eps, NON_NEGATIVE, defaults.eps),
    weightDecay: expectNumber(op, `${prefix}weightDecay`, options.weightDecay, NON_NEGATIVE, defaults.weightDecay),
  };
}

export type Rule = [variant: number, biasCorrection: boolean];

export function expectRule(op: string, options: Pick<AdamOptions, 'variant' | 'biasCorrection'>): Rule {
  return [
    VARIANT_CODES[expectChoice(op, 'variant', options.variant, VARIANTS, 'adamw')],
    expectBoolean(op, 'biasCorrection', options.biasCorrection, true),
  ];
}

/** The arrays of a step, which is done in place: they must be contiguous, and those it writes must be separate. */
export class StepArrays {
  readonly #written: [string, View][] = [];
  readonly #read: [string, View][] = [];

  constructor(readonly operands: Operands) {}

  add(access: 'written' | 'read', name: string, tensor: unknown, dtypes: readonly DType[], shape?: Shape): View {
    const view = this.operands.tensor(name, tensor, dtypes, shape);
    if (!isPlain(view)) {
      throw invalid(
        this.operands.op,
        `expected ${name} to be contiguous, got shape ${show(view.shape)} with strides ${show(view.strides)}`,
      );
    }
    (access === 'written' ? this.#written : this.#read).push([name, view]);
    return view;
  }

  expectSeparate(): void {
    const all = [...this.#written, ...this.#read];
    const clash = findOverlap(
      all.map(([, view]) => view),
      this.#written.length,
    );
    if (clash) throw invalid(this.operands.op, `${all[clash[0]][0]} and ${all[clash[1]][0]} overlap in memory`);
  }
}
