// Calls of the ops that take lists of tensors.
import type { DType } from 'warpstep';
import type { TensorSpec } from '../workloads/arguments.mjs';
import { type CaseBuilder, tensor } from './builder.mjs';

const forwardOnly = true;
const ADAM_BYTES = 28;

export function lists(cases: CaseBuilder) {
  const flag = tensor([1], 'int32', { values: 'zeros' });
  const [elements] = cases.shape([], 'float32');
  const few = { count: 20, size: Math.ceil(elements / 20) };
  const many = { count: cases.extent(Math.min(2000, elements >> 12) || 3), size: cases.extent(1001) };
  for (const { count, size } of [few, many]) {
    const listOf = (dtype: DType, more?: Partial<TensorSpec>) =>
      Array.from({ length: count }, () => tensor([size], dtype, more));
    const note = `in a list of ${count}`;
    const states = listOf('float32').map((x) => ({
      value: x,
      grad: x,
      m: x,
      v: { ...x, values: 'positive' as const },
    }));
    const adamOps = size === few.size ? ['adamStep', 'reversibleAdamStep', 'undoAdamStep'] : ['adamStep'];
    for (const op of adamOps)
      cases.add(op, note, [states, { step: 10 }], { forwardOnly, bytes: ADAM_BYTES * count * size });
    cases.add('copyMany', `to float16 ${note}`, [listOf('float32'), listOf('float16')], { forwardOnly });
    cases.add('checkFinite', note, [listOf('float32'), flag], { forwardOnly });
  }
  const [halves] = cases.shape([], 'float16');
  const tenOf = (dtype: DType, more?: Partial<TensorSpec>) =>
    Array.from({ length: 10 }, () => tensor([Math.ceil(halves / 10)], dtype, more));
  cases.add('copyMany', 'to float16 in a list of 10', [tenOf('float8_e5m2'), tenOf('float16')], { forwardOnly });
  cases.add('checkFinite', 'in a list of 10', [tenOf('float16'), flag], { forwardOnly });
  cases.add('checkFinite', 'all NaN in a list of 10', [tenOf('float16', { bad: 'all' }), flag], { forwardOnly });
}
