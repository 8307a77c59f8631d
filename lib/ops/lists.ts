import type { ListId } from '../../binding.js';
import { native } from '../runtime/addon.js';
import { COUNT, expectArray, expectBoolean, expectNumber, expectOptions } from '../runtime/arguments.js';
import { invalid, unexpected } from '../runtime/errors.js';
import { expectWritable } from '../tensor/copy.js';
import { type DType, DTYPES, FLOATS } from '../tensor/dtype.js';
import { findOverlap, overlaps } from '../tensor/overlap.js';
import type { Tensor } from '../tensor/tensor.js';
import { isPlain, optionalSlot, slot, type View } from '../tensor/view.js';
import { defineOp, launch } from './gateway.js';
import type { Launch } from './launch.js';
import { type CheckedList, ListCache } from './list-cache.js';
import type { Operands } from './operands.js';
import { createList } from './tables.js';

export interface CheckFiniteOptions {
  /**
   * Checks only every `stride`-th element of each tensor, in row-major order.
   * @defaultValue 1
   */
  stride?: number;
  /**
   * Sets the flag to 0 if all are finite.
   * @defaultValue false
   */
  clear?: boolean;
}

const CHECKED: readonly DType[] = [...FLOATS, 'float8_e5m2'];
const checkedLists = new ListCache<ListId>();
const copiedLists = new ListCache<ListId>();

/** Not `call.input`, which would check each of thousands of outputs against each of thousands of inputs. */
function plainOrCopy(call: Launch, view: View): View {
  return isPlain(view) ? view : call.copyOf(view);
}

function expectChecked(operands: Operands, tensors: readonly Tensor[]): CheckedList<ListId> {
  const views = tensors.map((tensor, i) => operands.tensor(`tensors[${i}]`, tensor, CHECKED));
  return {
    written: [],
    isDirect: views.every(isPlain),
    createTable(call) {
      const entries = views.map((view) => ({ tensor: plainOrCopy(call, view) }));
      return createList(call.op, call.place, entries);
    },
  };
}

/**
 * Sets `flag`, a one-element int32 tensor, to 1 if any of the tensors includes an infinity or NaN. Otherwise it stays
 * as it is.
 */
export const checkFinite = defineOp(
  'checkFinite',
  (operands, tensors: readonly Tensor[], flag: Tensor, options?: CheckFiniteOptions): void => {
    const { op } = operands;
    const given = expectArray(op, 'tensors', tensors);
    const list = checkedLists.get(operands, given, () => expectChecked(operands, given));
    const result = operands.element('flag', flag, ['int32']);
    const chosen = expectOptions(op, options, ['stride', 'clear']);
    const stride = expectNumber(op, 'stride', chosen.stride, COUNT, 1);
    const clear = expectBoolean(op, 'clear', chosen.clear, false);
    expectWritable(op, 'flag', result);
    launch(operands, (call) => {
      const table = list.tableFor(call);
      native.checkFinite(call.stream, table, stride, slot(result), clear);
    });
  },
);

function expectCopies(
  operands: Operands,
  sources: readonly Tensor[],
  destinations: readonly Tensor[],
  maySkip: boolean,
): CheckedList<ListId> {
  const from = sources.map((source, i) => operands.tensor(`sources[${i}]`, source));
  const to = destinations.map((target, i) => operands.written(`destinations[${i}]`, target, DTYPES, from[i].shape));
  const direct = to.filter(isPlain);
  const clash = findOverlap(direct, direct.length);
  if (clash) {
    const [first, second] = [to.indexOf(direct[clash[0]]), to.lastIndexOf(direct[clash[1]])];
    throw invalid(operands.op, `destinations[${first}] and destinations[${second}] overlap`);
  }
  const overwritesSources = findOverlap([...direct, ...from], direct.length) !== undefined;
  return {
    written: direct,
    isDirect: !overwritesSources && direct.length === to.length && from.every(isPlain),
    createTable(call) {
      const entries = from.map((source, i) => ({
        partner: overwritesSources ? call.copyOf(source) : plainOrCopy(call, source),
        tensor: call.output(to[i], { preserve: maySkip }),
      }));
      return createList(call.op, call.place, entries);
    },
  };
}

/** Copies and casts each source to the destination of the same shape, in one launch, unless the flag `skipIf` is set. */
export const copyMany = defineOp(
  'copyMany',
  (operands, sources: readonly Tensor[], destinations: readonly Tensor[], options?: { skipIf?: Tensor }): void => {
    const { op } = operands;
    const [from, to] = [expectArray(op, 'sources', sources), expectArray(op, 'destinations', destinations)];
    if (to.length !== from.length)
      throw unexpected(op, 'the length of destinations', `${from.length}, like sources`, to.length);
    const { skipIf } = expectOptions(op, options, ['skipIf']);
    const list = copiedLists.get(operands, from.concat(to), () =>
      expectCopies(operands, from, to, skipIf !== undefined),
    );
    const flag = operands.optionalFlag('skipIf', skipIf);
    if (to.length === 0) return;
    launch(operands, (call) => {
      const table = list.tableFor(call);
      const separate = flag && list.written.some((view) => overlaps(view, flag)) ? call.copyOf(flag) : flag;
      native.copyList(call.stream, table, undefined, true, optionalSlot(separate));
    });
  },
);
