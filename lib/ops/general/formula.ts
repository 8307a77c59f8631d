// What all elementwise ops share: broadcasting, dtypes, `out`, and gradients that are themselves formulas.
import type { Gradient } from '../../autograd/gradient.js';
import type { Node } from '../../autograd/node.js';
import { ANY_NUMBER, expectOptions, INTEGER } from '../../runtime/arguments.js';
import { show, unexpected } from '../../runtime/errors.js';
import { evaluateInto, formulaOf, type Input, sumInto } from '../../tensor/arithmetic.js';
import { atLeastAsWide, type DType, FLOATS, INTEGERS, NUMBERS } from '../../tensor/dtype.js';
import { coincide, overlaps } from '../../tensor/overlap.js';
import { broadcastShapes, expectWithinLimits, sameShape, type Shape } from '../../tensor/shape.js';
import { type Scalar, Tensor } from '../../tensor/tensor.js';
import { denseStrides, repeatsElements, type View } from '../../tensor/view.js';
import { defineOp, type Derivative, launch, NO_GRADIENT_NEEDED } from '../gateway.js';
import { type Launch, resultOf } from '../launch.js';
import type { Operands } from '../operands.js';
import { contribute, widerOf } from './results.js';

export const OUT = ['out'];
export const COMPARABLE: readonly DType[] = [...NUMBERS, 'bool'];

export interface OutOptions {
  /** Where the result goes. It may be an input, or of a wider dtype. */
  out?: Tensor;
}

/**
 * An input's gradient: the result's own ('unchanged'), or a formula of native/math/elementwise.h and its arguments.
 * 'grad' is the result's gradient. The values that a rule names are saved, and no others.
 */
export type Rule<Name extends string> =
  'unchanged' | readonly [formula: string, ...(Name | 'grad' | 'result' | number)[]];

export interface Definition<Name extends string> {
  formula: string;
  /** In the formula's order. */
  inputs: readonly Name[];
  /** A rule for each input, or null for one that is never a float tensor. 'bool' is for a comparison. */
  gradients: Record<NoInfer<Name>, Rule<NoInfer<Name>> | null> | 'bool' | 'refused';
}

/** From this size on, it pays to transpose first an input whose runs are too short for the kernel's own tiles. */
const LARGE = 1 << 20;
const SHORTEST_TILED_RUN = 24;

function fastestDim({ shape, strides }: View): number {
  return strides.findIndex((stride, dim) => stride === 1 && shape[dim] > 1);
}

/** The kernel takes any strides, so few inputs need a copy. */
function readable(call: Launch, input: Input, target: View): Input {
  if (typeof input === 'number') return input;
  if (input.flags !== 0 || (overlaps(target, input) && !coincide(target, input))) return call.copyOf(input);
  if (input.size < LARGE || !sameShape(input.shape, target.shape) || repeatsElements(input)) return input;
  const [own, wanted] = [fastestDim(input), fastestDim(target)];
  if (own < 0 || wanted < 0 || own === wanted) return input;
  const shortestRun = Math.min(input.strides[wanted], target.strides[own]);
  return shortestRun < SHORTEST_TILED_RUN ? call.copyOf(input, denseStrides(target)) : input;
}

function shapeOf(op: string, names: readonly string[], inputs: readonly Input[]): Shape {
  let shape: Shape | undefined;
  for (let index = 0; index < inputs.length; index++) {
    const input = inputs[index];
    if (typeof input === 'number' || (shape && sameShape(shape, input.shape))) continue;
    const joint = shape ? broadcastShapes(shape, input.shape) : input.shape;
    if (!joint)
      throw unexpected(op, `the shape of ${names[index]}`, `one that broadcasts with ${show(shape)}`, input.shape);
    shape = shape ? expectWithinLimits(op, 'the broadcast shape', joint) : joint;
  }
  return shape ?? [];
}

/** The layout of the first input that is not broadcast. */
function stridesFor(shape: Shape, inputs: readonly Input[]): Shape | undefined {
  for (const input of inputs) {
    if (typeof input !== 'number' && sameShape(input.shape, shape) && !repeatsElements(input))
      return denseStrides(input);
  }
  return undefined;
}

const MUL = formulaOf('mul');

/** The gradient of a broadcast factor is a sum of products, which needs no temporary. Says whether this was one. */
function addSumOfProducts(op: string, gradient: Gradient, [a, b]: readonly Input[]): boolean {
  if (typeof a === 'number' || typeof b === 'number' || sameShape(gradient.shape, a.shape)) return false;
  if (a.dtype !== b.dtype || !sameShape(a.shape, b.shape)) return false;
  gradient.writeView((out, accumulate) => {
    sumInto(op, out, a, accumulate, b);
  });
  return true;
}

/** Returns what describes the gradients of one call. */
function compileRules(names: readonly string[], rules: Record<string, Rule<string> | null>) {
  const steps = names.map((name) => {
    const rule = rules[name];
    return rule === null || rule === 'unchanged' ? rule : { formula: formulaOf(rule[0]), uses: rule.slice(1) };
  });
  return (node: Node, inputs: readonly Input[], result: Tensor) => {
    const { op } = node;
    const output = Tensor.viewOf(op, 'the result', result);
    const save = (use: string | number): Input | undefined => {
      if (use === 'grad') return undefined;
      const value = typeof use === 'number' ? use : use === 'result' ? output : inputs[names.indexOf(use)];
      if (typeof value !== 'number') node.save(use === 'result' ? 'the result' : String(use), value);
      return value;
    };
    const terms = steps.flatMap((step, index) => {
      const gradient = step && node.gradientOf(inputs[index]);
      if (!gradient) return [];
      return [
        { gradient, step: step === 'unchanged' ? undefined : { formula: step.formula, saved: step.uses.map(save) } },
      ];
    });
    node.derive(result, (upstream) => {
      for (const { gradient, step } of terms) {
        if (!step) {
          gradient.pass(upstream);
          continue;
        }
        const values = step.saved.map((value) => value ?? upstream.totalView());
        if (step.formula === MUL && addSumOfProducts(op, gradient, values)) continue;
        launch({ op, place: gradient.place }, (call) => {
          const produce = (term: View) => {
            evaluateInto(
              op,
              step.formula,
              widerOf(output.dtype, term.dtype),
              term,
              values.map((value) => readable(call, value, term)),
            );
          };
          if (sameShape(gradient.shape, output.shape)) {
            contribute(call, gradient, output.strides, produce);
            return;
          }
          // A term that is still to be summed into a wider gradient must not overflow first.
          const term = call.allocate(output.shape, widerOf(output.dtype, gradient.dtype), output.strides);
          produce(term);
          gradient.addView(term);
        });
      }
    });
  };
}

/** Returns the body of an op, which takes checked inputs and the dtype that they combine to. */
export function elementwise<const Name extends string>({ formula, inputs: names, gradients }: Definition<Name>) {
  const code = formulaOf(formula);
  const givesBool = gradients === 'bool';
  const describe = typeof gradients === 'object' ? compileRules(names, gradients) : undefined;
  return (operands: Operands, inputs: readonly Input[], dtype: DType, out: Tensor | undefined): Tensor => {
    const { op } = operands;
    const shape = shapeOf(op, names, inputs);
    const resultDType = givesBool ? 'bool' : dtype;
    const given = out === undefined ? undefined : operands.written('out', out, atLeastAsWide(resultDType), shape);
    let derivative: Derivative<Tensor> | undefined = givesBool ? NO_GRADIENT_NEEDED : undefined;
    if (describe && operands.tracked) {
      derivative = (node, result) => {
        describe(node, inputs, result);
      };
    }
    return launch(
      operands,
      (call) => {
        const result = given ?? call.allocate(shape, resultDType, stridesFor(shape, inputs));
        const target = result.flags === 0 ? result : call.output(result);
        evaluateInto(
          op,
          code,
          givesBool ? dtype : target.dtype,
          target,
          inputs.map((input) => readable(call, input, target)),
        );
        return resultOf(out, result);
      },
      derivative,
    );
  };
}

/** Checks the input that goes with one of `dtype`: floats with floats, and integers with their own dtype. */
export function expectPartner(operands: Operands, name: string, value: Scalar, dtype: DType): Input {
  const floating = FLOATS.includes(dtype);
  if (!(value instanceof Tensor)) return operands.scalar(name, value, floating ? ANY_NUMBER : INTEGER);
  const { size, dtype: own } = Tensor.viewOf(operands.op, name, value);
  if (own === dtype) return operands.tensor(name, value);
  return operands.tensor(name, value, size === 1 ? (floating ? NUMBERS : INTEGERS) : floating ? FLOATS : [dtype]);
}

/** A number or a single element does not widen the result. */
export function combinedDType(dtype: DType, partner: Input): DType {
  return typeof partner === 'number' || partner.size === 1 ? dtype : widerOf(dtype, partner.dtype);
}

/** An op of one tensor, on the formula of the same name. */
export function unary(op: string, dtypes: readonly DType[], gradient: Rule<'x'>) {
  const body = elementwise({ formula: op, inputs: ['x'], gradients: { x: gradient } });
  return defineOp(op, (operands, x: Tensor, options?: OutOptions): Tensor => {
    const input = operands.tensor('x', x, dtypes);
    return body(operands, [input], input.dtype, expectOptions(op, options, OUT).out);
  });
}

/** An op of a tensor and a tensor or number, on the formula of the same name. */
export function binary(op: string, dtypes: readonly DType[], gradients: Record<'a' | 'b', Rule<'a' | 'b'>>) {
  const body = elementwise({ formula: op, inputs: ['a', 'b'], gradients });
  return defineOp(op, (operands, a: Tensor, b: Scalar, options?: OutOptions): Tensor => {
    const left = operands.tensor('a', a, dtypes);
    const right = expectPartner(operands, 'b', b, left.dtype);
    return body(operands, [left, right], combinedDType(left.dtype, right), expectOptions(op, options, OUT).out);
  });
}

/** The same with a bool result. `inputs` are in the formula's order. */
export function comparison(op: string, formula: string, inputs: readonly ['a', 'b'] | readonly ['b', 'a']) {
  const body = elementwise({ formula, inputs, gradients: 'bool' });
  return defineOp(op, (operands, a: Tensor, b: Scalar, options?: OutOptions): Tensor => {
    const left = operands.tensor('a', a, COMPARABLE);
    // Integers can be compared with any number.
    const dtype = typeof b === 'number' && !FLOATS.includes(left.dtype) && !INTEGER.has(b) ? 'float64' : left.dtype;
    const right = expectPartner(operands, 'b', b, dtype);
    const ordered = inputs[0] === 'a' ? [left, right] : [right, left];
    return body(operands, ordered, combinedDType(dtype, right), expectOptions(op, options, OUT).out);
  });
}
