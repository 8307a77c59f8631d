// The small tensors that steer an optimizer on the device. native/math/adam_records.h says what each field holds.
import type { Place } from '../runtime/device.js';
import { codesOf } from '../runtime/enums.js';
import type { Resources } from '../runtime/owned.js';
import type { DType } from '../tensor/dtype.js';
import { upload } from '../tensor/host-transfer.js';
import type { Shape } from '../tensor/shape.js';
import { allocateView, type View } from '../tensor/view.js';

/** A native record, given all its fields. */
function recordOf<const Field extends string>(name: string, fields: readonly Field[]) {
  const at = codesOf(name, fields);
  return {
    at,
    fields,
    length: fields.length,
    /** A field that is left out is 0. */
    encode(values: Partial<Record<Field, number>>): number[] {
      const numbers = fields.map(() => 0);
      for (const field of fields) numbers[at[field]] = values[field] ?? 0;
      return numbers;
    },
  };
}

/** Named as in a state dict. */
export const COUNTERS = recordOf('AdamCounters', [
  'step',
  'skipped_steps',
  'skips_in_a_row',
  'steps_since_rescale',
  'published_e5m2',
  'grad_norm',
  'last_scale',
  'scale_to_regain',
  'regain_after',
  'regain_on_trial',
]);
export const GROUP = recordOf('AdamGroup', ['lr', 'beta1', 'beta2', 'eps', 'weightDecay', 'frozen', 'frozenSteps']);
export const FLAGS = recordOf('AdamFlags', [
  'skipped',
  'valuesWritten',
  'valuesUnwatched',
  'anyFrozen',
  'firstNonFinite',
]);

export function holdNumbers(
  { op, place }: { op: string; place: Place },
  owner: Resources,
  shape: Shape,
  dtype: DType,
  numbers: readonly number[],
): View {
  const view = allocateView(op, place, shape, dtype);
  owner.add(view.storage);
  upload(op, view, new Float64Array(numbers), 'float64');
  return view;
}
