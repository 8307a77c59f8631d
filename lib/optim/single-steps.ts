// apex's single steps over state that the caller owns. One entry or thousands take the same few launches.
import type { AdamTableId } from '../../binding.js';
import type { Parameter } from '../autograd/parameter.js';
import { native } from '../runtime/addon.js';
import { COUNT, expectArray, expectObject, expectOptions, NON_NEGATIVE, POSITIVE } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_FREEZE } from '../runtime/capture.js';
import { codesOf } from '../runtime/enums.js';
import { invalid } from '../runtime/errors.js';
import { strict } from '../runtime/strict.js';
import { type DType, WIDE_FLOATS } from '../tensor/dtype.js';
import type { Scalar, Tensor } from '../tensor/tensor.js';
import { isLaidOut, optionalSlot, scalarSlot, type View } from '../tensor/view.js';
import { launch } from '../ops/gateway.js';
import type { Launch } from '../ops/launch.js';
import { type CheckedList, ListCache } from '../ops/list-cache.js';
import { Operands } from '../ops/operands.js';
import { type AdamEntry, createAdamTable } from '../ops/tables.js';
import {
  ADAM_OPTIONS,
  type AdamOptions,
  DEFAULT_SETTINGS,
  expectRule,
  expectSettings,
  type GroupSettings,
} from './settings.js';
import { StepArrays } from './step-arrays.js';

export interface AdamState extends Parameter {
  /** float32 or float64, like `v`. */
  m: Tensor;
  v: Tensor;
  /** Gets the new value: float16, bfloat16 or float8_e5m2. */
  copy?: Tensor;
}

export interface AdamStepOptions extends Omit<AdamOptions, 'lr'> {
  /** Which step this is, from 1. It must be a tensor inside a capture. */
  step: Scalar;
  /**
   * The learning rate.
   * @defaultValue 1e-3
   */
  lr?: Scalar;
  /**
   * Divides the gradient.
   * @defaultValue 1
   */
  gradScale?: Scalar;
}

const CODES = codesOf('AdamAction', ['step', 'reversibleStep', 'undo']);
const ACTIONS = { adamStep: CODES.step, reversibleAdamStep: CODES.reversibleStep, undoAdamStep: CODES.undo };
// What each call names its flag.
const FLAGS = { adamStep: 'skipIf', reversibleAdamStep: 'flag', undoAdamStep: 'onlyIf' } as const;
type Action = keyof typeof FLAGS;
const STATE_KEYS = ['value', 'grad', 'm', 'v', 'copy'];
const COPIES: readonly DType[] = ['float16', 'bfloat16', 'float8_e5m2'];

const steppedLists = new ListCache<AdamTableId>();

/** Whether `state` is an object literal with only STATE_KEYS, which takes a fraction of the general check's time. */
function isUsualState(state: unknown): boolean {
  if (typeof state !== 'object' || state === null || Object.getPrototypeOf(state) !== Object.prototype) return false;
  for (const key in state)
    if (key !== 'value' && key !== 'grad' && key !== 'm' && key !== 'v' && key !== 'copy') return false;
  return true;
}

/** Each state's tensors, in the order of STATE_KEYS. */
function tensorsOf(op: string, states: readonly AdamState[]): unknown[] {
  const given = expectArray(op, 'states', states);
  const tensors: unknown[] = [];
  for (let i = 0; i < given.length; i++) {
    const state = given[i];
    if (!isUsualState(state)) expectOptions(op, expectObject(op, `states[${i}]`, state), STATE_KEYS, `states[${i}]`);
    tensors.push(state.value, state.grad, state.m, state.v, state.copy);
  }
  return tensors;
}

function expectStates(operands: Operands, tensors: readonly unknown[]): CheckedList<AdamTableId> {
  const arrays = new StepArrays<AdamEntry & { name: string }>(operands);
  for (let at = 0; at < tensors.length; at += STATE_KEYS.length) {
    const name = `states[${at / STATE_KEYS.length}]`;
    const [givenValue, givenGrad, givenM, givenV, givenCopy] = tensors.slice(at, at + STATE_KEYS.length);
    const { value, grad } = arrays.parameter(name, givenValue, givenGrad);
    const { shape } = value;
    const m = arrays.dense(`${name}.m`, givenM, value.dtype === 'float64' ? ['float64'] : WIDE_FLOATS, shape);
    const v = arrays.dense(`${name}.v`, givenV, [m.dtype], shape);
    const copy = givenCopy === undefined ? undefined : arrays.dense(`${name}.copy`, givenCopy, COPIES, shape);
    arrays.add({ name, value, grad, m, v, copy });
  }
  arrays.expectSeparate();
  const { entries } = arrays;
  const written: View[] = [];
  let isDirect = true;
  for (const { value, m, v, copy } of entries) {
    for (const view of copy ? [value, m, v, copy] : [value, m, v]) {
      view.storage.noteWrite();
      written.push(view);
      isDirect &&= isLaidOut(view, value.strides);
    }
  }
  return {
    written,
    isDirect,
    createTable: (call) =>
      createAdamTable(call.op, call.place, isDirect ? entries : entries.map((entry) => inOneLayout(call, entry))),
  };
}

/** The entry with all its arrays laid out like its value, through copies where they are not. */
function inOneLayout(call: Launch, entry: AdamEntry): AdamEntry {
  const staging = { strides: entry.value.strides, preserve: true };
  return {
    ...entry,
    m: call.output(entry.m, staging),
    v: call.output(entry.v, staging),
    copy: call.output(entry.copy, staging),
  };
}

function expectInverse(
  op: string,
  { betas, weightDecay }: GroupSettings,
  { variant = 'adamw', lr }: Partial<AdamStepOptions>,
): void {
  const refuse = (cause: string) => invalid(op, `a step with ${cause} has no inverse`);
  if (betas.includes(0)) throw refuse('a beta of 0');
  if (variant === 'adam' && weightDecay !== 0) throw refuse("variant 'adam' and weightDecay");
  if (variant === 'adamw' && typeof lr === 'number' && lr * weightDecay === 1) throw refuse('lr × weightDecay = 1');
}

function run(
  op: Action,
  states: readonly AdamState[],
  options: AdamStepOptions & Partial<Record<(typeof FLAGS)[Action], Tensor>>,
): void {
  const operands = new Operands(op);
  const tensors = tensorsOf(op, states);
  const list = steppedLists.get(operands, tensors, () => expectStates(operands, tensors));
  const chosen = expectOptions(op, options, [...ADAM_OPTIONS, 'step', 'gradScale', FLAGS[op]]);
  const settings = expectSettings(op, { ...chosen, lr: undefined });
  const rule = expectRule(op, chosen);
  const scalars = [
    operands.scalar('lr', chosen.lr, NON_NEGATIVE, DEFAULT_SETTINGS.lr),
    operands.scalar('step', chosen.step, COUNT),
    operands.scalar('gradScale', chosen.gradScale, POSITIVE, 1),
  ];
  if (typeof chosen.step === 'number') refuseInCapture(`${op} with a number as step`, WOULD_FREEZE);
  const flag = operands.optionalFlag(FLAGS[op], chosen[FLAGS[op]]);
  if (op !== 'adamStep') expectInverse(op, settings, chosen);
  if (tensors.length === 0) return;

  launch(operands, (call) => {
    if (op === 'reversibleAdamStep') flag?.storage.noteWrite();
    const table = list.tableFor(call);
    const [lr, step, gradScale] = scalars.map((scalar) => call.input(scalar));
    native.adamSingleStep(
      call.stream,
      table,
      ACTIONS[op],
      ...rule,
      ...settings.betas,
      settings.eps,
      settings.weightDecay,
      scalarSlot(lr),
      scalarSlot(step),
      scalarSlot(gradScale),
      optionalSlot(flag),
    );
  });
}

/** One Adam step on every entry, unless the flag `skipIf` (a one-element int32 tensor) is set. */
export const adamStep = strict(function adamStep(
  states: readonly AdamState[],
  options: AdamStepOptions & { skipIf?: Tensor },
): void {
  run('adamStep', states, options);
});

/**
 * Steps the elements whose scaled gradient and its square are finite. If an entry has others, `flag` is set to 1 and
 * element 0 of that entry's `copy` becomes +∞.
 */
export const reversibleAdamStep = strict(function reversibleAdamStep(
  states: readonly AdamState[],
  options: AdamStepOptions & { flag?: Tensor },
): void {
  run('reversibleAdamStep', states, options);
});

/** Inverts `reversibleAdamStep`, given the same gradients and options. With `onlyIf`, only if that flag is set. */
export const undoAdamStep = strict(function undoAdamStep(
  states: readonly AdamState[],
  options: AdamStepOptions & { onlyIf?: Tensor },
): void {
  run('undoAdamStep', states, options);
});
