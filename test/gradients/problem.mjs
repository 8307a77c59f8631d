// Compares the tape's gradients of a function with its finite differences.
import * as ws from 'warpstep';
import { assertClose } from '../helpers/assertions.mjs';
import { DIFFERENCE_TOLERANCE, finiteDifferences } from '../helpers/kernels.mjs';
import { Random } from '../helpers/random.mjs';
import { AWKWARD_LAYOUTS, makeTensor } from '../helpers/tensors.mjs';
import { bytesLeftBy } from '../helpers/work.mjs';
import { sizeOf } from '../reference/layout.mjs';

const COARSE_STEP = 1 / 16;
/** What a `grad` holds before it is written. */
const STALE = 3;
const dtype = 'float64';

const coarseValue = (random) => random.pick([-1, 1]) * random.integer(2, 33) * COARSE_STEP;

export class Problem {
  constructor({ shapes, fn, positive, coarse, layouts }, device) {
    const random = new Random(shapes.flat().reduce((seed, extent) => 31 * seed + extent, 7) % 2 ** 31);
    const draw = () => (coarse ? coarseValue(random) : positive ? random.uniform(0.5, 2) : random.normal());
    Object.assign(this, { shapes, layouts, device, step: coarse ? COARSE_STEP : undefined });
    this.values = shapes.map((shape) => Array.from({ length: sizeOf(shape) }, draw));
    this.run = (inputs) => fn(...inputs, { device });
    this.random = random;
  }

  /** Parameters whose `grad` holds STALE. */
  parameters(gradLayout = AWKWARD_LAYOUTS.contiguous) {
    return this.shapes.map((shape, i) => {
      const place = (values, layout) => makeTensor(values, { shape, dtype, device: this.device, ...layout });
      return {
        value: place(this.values[i], this.layouts?.[i]),
        grad: place(Array(sizeOf(shape)).fill(STALE), gradLayout(shape)),
      };
    });
  }

  /** The loss is the result's dot product with these, so that each element counts differently. */
  weigh(inputs) {
    const { shape, device } = ws.scope(() => {
      const result = this.run(inputs);
      return { shape: result.shape, device: result.device };
    });
    this.weights = Array.from({ length: sizeOf(shape) }, () => coarseValue(this.random));
    const weights = makeTensor(this.weights, { shape, dtype, device });
    return (result) => ws.sum(ws.mul(result.to({ dtype }), weights));
  }

  async slopes(inputs) {
    const slopes = [];
    for (const [i, input] of inputs.entries()) {
      const lossAt = (values) => {
        input.write(Float64Array.from(values));
        const result = ws.scope(() => this.run(inputs).readSync('float64'));
        return result.reduce((total, value, index) => total + value * this.weights[index], 0);
      };
      slopes.push(await finiteDifferences(this.values[i], lossAt, this.step));
      input.write(Float64Array.from(this.values[i]));
    }
    return slopes;
  }
}

export const valuesOf = (parameters) => parameters.map(({ value }) => value);

export async function assertDifferentiable(t, problem, label) {
  const plain = problem.parameters();
  const project = problem.weigh(valuesOf(plain));
  const slopes = await problem.slopes(valuesOf(plain));
  const check = (how, parameters, lossOf, { wanted = parameters, ...options } = {}, expected = (slope) => slope) => {
    const left = bytesLeftBy(problem.device, () =>
      ws.gradients(wanted, () => lossOf(problem.run(valuesOf(parameters))), options).dispose(),
    );
    // A case may make a layer or a generator, which no scope frees.
    if (bytesLeftBy(problem.device, () => ws.scope(() => void problem.run(valuesOf(parameters)))) === 0)
      t.true(left <= 0, `${label}, ${how}: ${left} bytes are left`);
    for (const parameter of wanted) {
      const i = parameters.indexOf(parameter);
      assertClose(t, parameter.grad.readSync(), slopes[i].map(expected), {
        ...DIFFERENCE_TOLERANCE,
        label: `${label}, ${how}, input ${i}`,
      });
    }
  };
  const { reversed, stepped } = AWKWARD_LAYOUTS;
  check('contiguous', plain, project);
  check('into other strides', problem.parameters(reversed), project);
  const accumulating = { accumulate: true, gradOutput: 0.5 };
  check('accumulating', problem.parameters(stepped), project, accumulating, (slope) => STALE + slope / 2);
  if (plain.length > 1) {
    for (const i of plain.keys()) {
      const parameters = problem.parameters();
      check('for one input alone', parameters, project, { wanted: [parameters[i]] });
    }
  }
  // As the root, an op gets the loss's own gradient, which takes another path.
  if (problem.weights.length === 1) {
    const gradOutput = ws.full([], problem.weights[0], { dtype, device: problem.device });
    check('as the loss', problem.parameters(), (result) => result, { gradOutput });
  }
}
