// Checks every gradient against finite differences in float64. Each file in cases/ exports a table with an entry for
// each function, class, `Tensor.method` and `nn.Layer` of its area:
//
//   name: [case, ...]             it has a gradient
//   name: { constant: case }      it takes a tensor that needs a gradient, and none flows through it
//   name: { refuses: case }       it refuses such a tensor
//   name: 'why it has no case'
//
// A case is { shapes, fn, positive, coarse }. `fn` gets a float64 parameter of each shape and then `{ device }`, and may
// return any shape. Values are normal, or in [0.5, 2] with `positive`, or exact in every float dtype with `coarse`.
import { readdirSync } from 'node:fs';
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import { assertInvalid, assertSame } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { exportsOf, methodsOf } from '../helpers/exports.mjs';
import { assertDifferentiable, Problem, valuesOf } from './problem.mjs';
import test from '../helpers/test.mjs';

const folder = new URL('cases/', import.meta.url);
const tables = await Promise.all(readdirSync(folder).map((name) => import(new URL(name, folder))));
const entries = tables.flatMap((table) => Object.entries(table.default));

test('every export, view and cast has one entry', (t) => {
  const required = [
    ...exportsOf(ws),
    ...methodsOf(ws.Tensor.prototype).map((name) => `Tensor.${name}`),
    ...exportsOf(nn).map((name) => `nn.${name}`),
  ];
  const names = entries.map(([name]) => name);
  t.deepEqual(
    {
      missing: required.filter((name) => !names.includes(name)),
      repeated: names.filter((name, index) => names.indexOf(name) !== index),
      unknown: names.filter((name) => !required.includes(name) && !required.includes(name.split('.')[0])),
    },
    { missing: [], repeated: [], unknown: [] },
  );
});

function assertConstant(t, problem, label) {
  const parameters = problem.parameters();
  const project = problem.weigh(valuesOf(parameters));
  ws.gradients(parameters, () => project(problem.run(valuesOf(parameters))));
  for (const { grad } of parameters) assertSame(t, grad.readSync(), Array(grad.size).fill(0), label);
}

function assertRefused(t, problem) {
  const parameters = problem.parameters();
  const attempt = () => {
    problem.run(valuesOf(parameters));
    return ws.zeros([]);
  };
  assertInvalid(t, () => ws.gradients(parameters, attempt), /gradient/);
}

const KINDS = {
  differentiable: ['matches finite differences', assertDifferentiable],
  constant: ['is a constant', assertConstant],
  refuses: ['refuses a tensor that needs a gradient', assertRefused],
};

for (const [name, entry] of entries) {
  if (typeof entry === 'string') continue;
  for (const [kind, cases] of Object.entries(Array.isArray(entry) ? { differentiable: entry } : entry)) {
    const [title, assert] = KINDS[kind];
    deviceTest(`${name} ${title}`, async (t, device) => {
      for (const [index, one] of [cases].flat().entries()) await assert(t, new Problem(one, device), `case ${index}`);
    });
  }
}
