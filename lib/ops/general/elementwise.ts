// Each op names its formula in native/math/elementwise.h, and the formulas of its gradients. Inputs broadcast.
import { ANY_NUMBER, expectChoice, expectNumber, expectOptions } from '../../runtime/arguments.js';
import { invalid, unexpected } from '../../runtime/errors.js';
import { FLOATS, NUMBERS } from '../../tensor/dtype.js';
import { type Scalar, Tensor } from '../../tensor/tensor.js';
import { defineOp } from '../gateway.js';
import {
  binary,
  combinedDType,
  COMPARABLE,
  comparison,
  elementwise,
  expectPartner,
  OUT,
  type OutOptions,
  unary,
} from './formula.js';

/** a + b. Floats, or integers, which wrap. */
export const add = binary('add', NUMBERS, { a: 'unchanged', b: 'unchanged' });
/** a − b. Floats, or integers, which wrap. */
export const sub = binary('sub', NUMBERS, { a: 'unchanged', b: ['neg', 'grad'] });
/** a × b. Floats, or integers, which wrap. */
export const mul = binary('mul', NUMBERS, { a: ['mul', 'grad', 'b'], b: ['mul', 'grad', 'a'] });
/** a / b, of floats. */
export const div = binary('div', FLOATS, { a: ['div', 'grad', 'b'], b: ['divBackward', 'grad', 'a', 'b'] });
/** The larger of a and b, or NaN if either is. Equal values share the gradient. */
export const maximum = binary('maximum', NUMBERS, {
  a: ['maximumBackward', 'grad', 'a', 'b'],
  b: ['maximumBackward', 'grad', 'b', 'a'],
});
/** The smaller of a and b, or NaN if either is. Equal values share the gradient. */
export const minimum = binary('minimum', NUMBERS, {
  a: ['maximumBackward', 'grad', 'b', 'a'],
  b: ['maximumBackward', 'grad', 'a', 'b'],
});

/** −x. */
export const neg = unary('neg', NUMBERS, ['neg', 'grad']);
/** |x|. Its gradient at 0 is 0. */
export const abs = unary('abs', NUMBERS, ['absBackward', 'grad', 'x']);
/** e to the power of x. */
export const exp = unary('exp', FLOATS, ['mul', 'grad', 'result']);
/** The natural logarithm. */
export const log = unary('log', FLOATS, ['div', 'grad', 'x']);
/** The square root. */
export const sqrt = unary('sqrt', FLOATS, ['sqrtBackward', 'grad', 'result']);
/** max(x, 0); NaN stays NaN. */
export const relu = unary('relu', FLOATS, ['reluBackward', 'grad', 'result']);
/** 1 / (1 + exp(−x)). */
export const sigmoid = unary('sigmoid', FLOATS, ['sigmoidBackward', 'grad', 'result']);
/** The hyperbolic tangent. */
export const tanh = unary('tanh', FLOATS, ['tanhBackward', 'grad', 'result']);
/** x × sigmoid(x). */
export const silu = unary('silu', FLOATS, ['siluBackward', 'grad', 'x']);

/** a < b, as bool. */
export const less = comparison('less', 'less', ['a', 'b']);
/** a ≤ b, as bool. */
export const lessEqual = comparison('lessEqual', 'lessEqual', ['a', 'b']);
/** a > b, as bool. */
export const greater = comparison('greater', 'less', ['b', 'a']);
/** a ≥ b, as bool. */
export const greaterEqual = comparison('greaterEqual', 'lessEqual', ['b', 'a']);
/** a = b, as bool. NaN equals nothing. */
export const equal = comparison('equal', 'equal', ['a', 'b']);
/** a ≠ b, as bool. */
export const notEqual = comparison('notEqual', 'notEqual', ['a', 'b']);

export interface GeluOptions extends OutOptions {
  /**
   * 'tanh' is the approximation that GPT-2 uses.
   * @defaultValue 'none'
   */
  approximate?: 'none' | 'tanh';
}

const GELUS = {
  none: elementwise({ formula: 'gelu', inputs: ['x'], gradients: { x: ['geluBackward', 'grad', 'x'] } }),
  tanh: elementwise({ formula: 'geluTanh', inputs: ['x'], gradients: { x: ['geluTanhBackward', 'grad', 'x'] } }),
};

/** x × Φ(x), where Φ is the standard normal distribution function. */
export const gelu = defineOp('gelu', (operands, x: Tensor, options?: GeluOptions): Tensor => {
  const { op } = operands;
  const input = operands.tensor('x', x, FLOATS);
  const { approximate, out } = expectOptions(op, options, ['approximate', 'out']);
  return GELUS[expectChoice(op, 'approximate', approximate, ['none', 'tanh'], 'none')](
    operands,
    [input],
    input.dtype,
    out,
  );
});

const POW = elementwise({
  formula: 'pow',
  inputs: ['x', 'exponent'],
  gradients: { x: ['powBackward', 'grad', 'x', 'exponent'], exponent: null },
});

/** x to the power of a number. */
export const pow = defineOp('pow', (operands, x: Tensor, exponent: number, options?: OutOptions): Tensor => {
  const { op } = operands;
  const input = operands.tensor('x', x, FLOATS);
  const inputs = [input, expectNumber(op, 'exponent', exponent, ANY_NUMBER)];
  return POW(operands, inputs, input.dtype, expectOptions(op, options, OUT).out);
});

export interface ClampOptions extends OutOptions {
  /** The smallest value to let through. Without it there is no lower bound. */
  min?: number;
  /** The largest value to let through. Without it there is no upper bound. */
  max?: number;
}

const CLAMP = elementwise({
  formula: 'clamp',
  inputs: ['x', 'min', 'max'],
  gradients: { x: ['clampBackward', 'grad', 'x', 'result'], min: null, max: null },
});
const BOUND = { words: 'a number other than NaN', has: (bound: number) => !Number.isNaN(bound) };

/** x held within the bounds; NaN stays NaN. The gradient passes where x is within them, or on one. */
export const clamp = defineOp('clamp', (operands, x: Tensor, options: ClampOptions): Tensor => {
  const { op } = operands;
  const input = operands.tensor('x', x, FLOATS);
  const { min, max, out } = expectOptions(op, options, ['min', 'max', 'out']);
  if (min === undefined && max === undefined) throw invalid(op, 'expected min or max in options, got neither');
  const lowest = expectNumber(op, 'min', min, BOUND, -Infinity);
  const highest = expectNumber(op, 'max', max, BOUND, Infinity);
  if (lowest > highest) throw unexpected(op, 'max', `at least min, ${lowest}`, highest);
  return CLAMP(operands, [input, lowest, highest], input.dtype, out);
});

const WHERE = elementwise({
  formula: 'where',
  inputs: ['condition', 'a', 'b'],
  gradients: { condition: null, a: ['where', 'condition', 'grad', 0], b: ['where', 'condition', 0, 'grad'] },
});

/** a where the bool `condition` is true, and b elsewhere. Two numbers give float32. */
export const where = defineOp(
  'where',
  (operands, condition: Tensor, a: Scalar, b: Scalar, options?: OutOptions): Tensor => {
    const { op } = operands;
    const mask = operands.tensor('condition', condition, ['bool']);
    const { out } = expectOptions(op, options, OUT);
    const sizeOf = (name: string, value: Scalar) =>
      value instanceof Tensor ? Tensor.viewOf(op, name, value).size : undefined;
    const [sizeOfA, sizeOfB] = [sizeOf('a', a), sizeOf('b', b)];
    if (sizeOfB !== undefined && (sizeOfA === undefined || (sizeOfA === 1 && sizeOfB !== 1))) {
      const right = operands.tensor('b', b, COMPARABLE);
      return WHERE(operands, [mask, expectPartner(operands, 'a', a, right.dtype), right], right.dtype, out);
    }
    const left = a instanceof Tensor ? operands.tensor('a', a, COMPARABLE) : expectNumber(op, 'a', a, ANY_NUMBER);
    const dtype = typeof left === 'number' ? 'float32' : left.dtype;
    const right = expectPartner(operands, 'b', b, dtype);
    return WHERE(operands, [mask, left, right], combinedDType(dtype, right), out);
  },
);

const RELU_BACKWARD = elementwise({ formula: 'reluBackward', inputs: ['gradOutput', 'output'], gradients: 'refused' });

/** `gradOutput` where relu's `output` was positive, and 0 elsewhere. */
export const reluBackward = defineOp(
  'reluBackward',
  (operands, gradOutput: Tensor, output: Tensor, options?: OutOptions): Tensor => {
    const gradient = operands.tensor('gradOutput', gradOutput, FLOATS);
    const inputs = [gradient, operands.tensor('output', output, [gradient.dtype], gradient.shape)];
    return RELU_BACKWARD(operands, inputs, gradient.dtype, expectOptions(operands.op, options, OUT).out);
  },
);
