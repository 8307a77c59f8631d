import { native } from '../runtime/addon.js';
import { COUNT, expectArray, expectBoolean, expectNumber, expectOptions } from '../runtime/arguments.js';
import { invalid, unexpected } from '../runtime/errors.js';
import { type DType, DTYPES, FLOATS } from '../tensor/dtype.js';
import { findOverlap, overlaps } from '../tensor/overlap.js';
import type { Tensor } from '../tensor/tensor.js';
import { isPlain, optionalSlot, slot, type View } from '../tensor/view.js';
import { launch } from './gateway.js';
import { type Launch } from './launch.js';
import { Operands } from './operands.js';
import { createList } from './tables.js';

const CHECKED: readonly DType[] = [...FLOATS, 'float8_e5m2'];

/** Not `call.input`, which would check each of thousands of outputs against each of thousands of inputs. */
function plainOrCopy(call: Launch, view: View): View {
  return isPlain(view) ? view : call.copyOf(view);
}

/**
 * Sets `flag`, a one-element int32 tensor, to 1 if every `stride`-th element of any of the tensors includes an infinity
 * or NaN. Otherwise it stays as it is, or with `clear` becomes 0.
 */
export function checkFinite(
  tensors: readonly Tensor[],
  flag: Tensor,
  options?: { /** 1 */ stride?: number; /** false */ clear?: boolean },
): void {
  const op = 'checkFinite';
  const operands = new Operands(op);
  const views = expectArray(op, 'tensors', tensors).map((tensor, i) =>
    operands.tensor(`tensors[${i}]`, tensor, CHECKED),
  );
  const result = operands.element('flag', flag, ['int32']);
  const chosen = expectOptions(op, options, ['stride', 'clear']);
  const stride = expectNumber(op, 'stride', chosen.stride, COUNT, 1);
  const clear = expectBoolean(op, 'clear', chosen.clear, false);
  launch(operands, (call) => {
    const list = call.add(
      createList(
        op,
        call.place,
        views.map((view) => ({ tensor: plainOrCopy(call, view) })),
      ),
    );
    native.checkFinite(call.stream, list.id, stride, slot(result), clear);
  });
}

/** Copies and casts each source to the destination of the same shape, in one launch, unless the flag `skipIf` is set. */
export function copyMany(
  sources: readonly Tensor[],
  destinations: readonly Tensor[],
  options?: { skipIf?: Tensor },
): void {
  const op = 'copyMany';
  const operands = new Operands(op);
  const from = expectArray(op, 'sources', sources).map((source, i) => operands.tensor(`sources[${i}]`, source));
  const targets = expectArray(op, 'destinations', destinations);
  if (targets.length !== from.length)
    throw unexpected(op, 'the length of destinations', `${from.length}, like sources`, targets.length);
  const to = targets.map((target, i) => operands.written(`destinations[${i}]`, target, DTYPES, from[i].shape));
  const flag = operands.optionalFlag('skipIf', expectOptions(op, options, ['skipIf']).skipIf);
  if (to.length === 0) return;
  const direct = to.filter(isPlain);
  const clash = findOverlap(direct, direct.length);
  if (clash)
    throw invalid(
      op,
      `destinations[${to.indexOf(direct[clash[0]])}] and destinations[${to.lastIndexOf(direct[clash[1]])}] overlap`,
    );
  const overwritesSources = findOverlap([...direct, ...from], direct.length) !== undefined;

  launch(operands, (call) => {
    const entries = from.map((source, i) => ({
      partner: overwritesSources ? call.copyOf(source) : plainOrCopy(call, source),
      tensor: call.output(to[i], { preserve: flag !== undefined }),
    }));
    const skipIf = flag && direct.some((view) => overlaps(view, flag)) ? call.copyOf(flag) : flag;
    native.copyList(
      call.stream,
      call.add(createList(op, call.place, entries)).id,
      undefined,
      true,
      optionalSlot(skipIf),
    );
  });
}
