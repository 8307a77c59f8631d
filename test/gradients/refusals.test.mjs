// Each mistake gets its message, leaks nothing and leaves the library usable.
import * as ws from 'warpstep';
import { assertInvalid, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { bytesLeftBy } from '../helpers/work.mjs';
import { learnt, sumOfSquares, valuesIn } from './building.mjs';

const custom = (backward) => ws.differentiable((x) => ({ output: ws.mul(x, 2), backward }));

/** Each is `fn`, given the parameter's value, an intermediate and tensors from outside. No grad is written. */
const IN_FORWARD = {
  'an op with no gradient': [
    ({ y }) => ws.sum(ws.reluBackward(y, y)),
    /^reluBackward: expected gradOutput to need no gradient.*detach\(gradOutput\)/,
  ],
  'a saved constant written in place': [
    ({ y, constant }) => [ws.sum(ws.mul(y, constant)), constant.fill(0)][0],
    /^mul: expected b to be unchanged until the backward pass/,
  ],
  'a saved constant written through a view, by an op': [
    ({ y, constant }) =>
      [ws.sum(ws.mul(y, constant)), ws.add(constant.slice(0, 1), 1, { out: constant.slice(0, 1) })][0],
    /^mul: expected b to be unchanged/,
  ],
  'a parameter written in place': [({ x }) => x.fill(0), /^fill: expected the destination to need no gradient/],
  'an intermediate written through detach': [({ y }) => ws.detach(y).fill(0), /written in place/],
  'an out for a result that needs a gradient': [
    ({ y, constant }) => ws.add(y, 1, { out: constant }),
    /^add: expected no out when a needs a gradient/,
  ],
  'a view of a parameter from before': [({ early }) => ws.sum(early), /^sum: .*view of a parameter.* made before/],
  'a loss that is not a scalar': [({ y }) => y, /^gradients: expected the shape of the loss .* got \[2\]/],
  'an integer loss': [({ y }) => ws.argmax(y), /^gradients: expected the dtype of the loss .* got 'int32'/],
  'no loss': [({ y }) => ({ los: ws.sum(y) }), /^gradients: expected the result of fn to be a Tensor or \{ loss/],
  'a promise': [({ y }) => Promise.resolve(ws.sum(y)), /synchronous/],
  'a nested call': [({ y }) => ws.gradients([], () => ws.sum(y)), /do not nest/],
  'a capture inside': [({ y }) => ws.Graph.capture(() => ws.sum(y), y.device).result, /Graph.capture/],
  'a differentiable op that closes over a parameter': [
    ({ x, y }) => ws.differentiable((z) => ({ output: ws.mul(z, x), backward: (grad) => [grad] }))(y),
    /^mul: expected b to be an input of the differentiable op/,
  ],
  'a differentiable op with no backward': [
    ({ y }) => ws.differentiable((z) => ({ output: ws.mul(z, 2) }))(y),
    /^differentiable: expected backward to be a function, got undefined/,
  ],
};

/** Each is the backward function of an op on the intermediate. */
const IN_BACKWARD = {
  'too few gradients': [() => [], /expected the result of backward to be an array of 1/],
  'no gradient for an input that needs one': [
    () => [undefined],
    /gradient of input 0, which needs one, to be a Tensor/,
  ],
  'a gradient of another shape': [(grad) => [ws.sum(grad)], /floats of shape \[2\]/],
  'a write to gradOutput': [(grad) => [ws.mul(grad, 2, { out: grad })], /leave gradOutput unchanged/],
};

function assertRecovers(t, device, fn, assertFails) {
  const w = learnt([1, 2], { device });
  w.grad.fill(7);
  const outside = { x: w.value, constant: ws.tensor([3, 4], { device }), early: w.value.slice(0, 1) };
  const attempt = () => ws.gradients([w], () => fn({ ...outside, y: ws.relu(ws.mul(w.value, w.value)) }));
  t.is(
    bytesLeftBy(device, () => assertFails(attempt)),
    0,
  );
  t.deepEqual([w.value, w.grad].map(valuesIn), [
    [1, 2],
    [7, 7],
  ]);
  w.value.write([2, 3]);
  ws.gradients([w], () => sumOfSquares(w.value));
  t.deepEqual(valuesIn(w.grad), [4, 6]);
}

for (const [title, [fn, message]] of Object.entries(IN_FORWARD)) {
  deviceTest(title, (t, device) => assertRecovers(t, device, fn, (attempt) => assertInvalid(t, attempt, message)));
}

for (const [title, [backward, message]] of Object.entries(IN_BACKWARD)) {
  deviceTest(`backward: ${title}`, (t, device) => {
    const fn = ({ y, constant }) => ws.sum(ws.mul(custom(backward)(y), constant));
    assertRecovers(t, device, fn, (attempt) => assertInvalid(t, attempt, message));
  });
}

deviceTest('a replay inside, whose result would pass for a constant', (t, device) => {
  const graph = ws.Graph.capture(() => ws.full([], 1, { device }), device);
  const fn = () => [graph.replay(), graph.result][1];
  assertRecovers(t, device, fn, (attempt) => assertInvalid(t, attempt, /^replay: not allowed inside gradients/));
  graph.dispose();
});

deviceTest("the user's own exception comes through, from fn, forward or backward", (t, device) => {
  const error = new Error('mine');
  const fail = (x) => {
    ws.mul(x, 2);
    throw error;
  };
  for (const fn of [({ y }) => fail(y), ({ y }) => ws.differentiable(fail)(y), ({ y }) => ws.sum(custom(fail)(y))])
    assertRecovers(t, device, fn, (attempt) => t.throws(attempt, { is: error }));
});

deviceTest('a disposed loss, and running out of memory', (t, device) => {
  const disposedLoss = ({ y }) => [ws.sum(y)].map((loss) => (loss.dispose(), loss))[0];
  assertRecovers(t, device, disposedLoss, (attempt) => assertThrows(t, attempt, 'ERR_DISPOSED', /the loss/));
  const huge = ({ y }) => ws.sum(ws.mul(y.expand([2 ** 46, 2]), 2));
  assertRecovers(t, device, huge, (attempt) => assertThrows(t, attempt, 'ERR_OUT_OF_MEMORY'));
});

deviceTest('fn may catch a refusal and go on', (t, device) => {
  const w = learnt([1, 2], { device });
  ws.gradients([w], () => {
    assertInvalid(t, () => ws.reluBackward(w.value, w.value));
    assertInvalid(t, () => ws.differentiable(() => ({}))(w.value));
    return sumOfSquares(w.value);
  });
  t.deepEqual(valuesIn(w.grad), [2, 4]);
});

deviceTest('bad parameters and options are refused before fn runs', (t, device) => {
  const w = learnt([1, 2], { device });
  const refuses = (message, parameters, options) =>
    assertInvalid(t, () => ws.gradients(parameters, () => t.fail(), options), message);
  const zeros = (shape, dtype) => ws.zeros(shape, { dtype, device });
  refuses(/expected parameters to be an array/, w);
  refuses(/parameters\[1\].value to be a Tensor/, [w, w.value]);
  refuses(/dtype of parameters\[0\].value/, [{ ...w, value: zeros([2], 'int32') }]);
  refuses(/parameters\[0\].value to take a gradient, got a view from detach/, [{ ...w, value: ws.detach(w.value) }]);
  for (const grad of [zeros([3]), zeros([1]).expand([2]), zeros([2], 'complex64').conj().imag()])
    refuses(/parameters\[0\].grad to be of shape \[2\]/, [{ ...w, grad }]);
  refuses(/parameters\[1\] has the value of an earlier parameter/, [w, { ...w, grad: zeros([2]) }]);
  refuses(/parameters\[0\].grad and parameters\[1\].grad overlap/, [w, { ...w, value: zeros([2]) }]);
  refuses(/parameters\[0\].grad and parameters\[0\].value overlap/, [{ ...w, grad: w.value }]);
  refuses(/gradOutput to be a finite number/, [w], { gradOutput: NaN });
  refuses(/gradOutput to be a number or a tensor of one/, [w], { gradOutput: zeros([2]) });
  refuses(/unknown option 'acumulate'/, [w], { acumulate: true });
  assertInvalid(t, () => ws.parameter(zeros([2], 'int32')), /^parameter: expected the dtype of value/);
  assertInvalid(t, () => ws.parameter(ws.detach(w.value)), /^parameter: .* view from detach/);
});

deviceTest('a list of parameters that has changed since the last call is checked again', async (t, device) => {
  const make = (value) => ws.parameter(ws.full([2], value, { device }));
  const parameters = [make(1)];
  const run = () =>
    ws.gradients(parameters, () => parameters.map(({ value }) => sumOfSquares(value)).reduce((a, b) => ws.add(a, b)));
  const grads = () => Promise.all(parameters.map(({ grad }) => grad.toArray()));
  for (const [change, expected] of [
    [() => undefined, [2]],
    [() => parameters.push(make(2)), [2, 4]],
    [() => (parameters[0].value = make(3).value), [6, 4]],
    [() => (parameters[1].grad = make(0).grad), [6, 4]],
  ]) {
    change();
    run();
    t.deepEqual(
      await grads(),
      expected.map((value) => [value, value]),
    );
  }
  parameters[1].grad.dispose();
  t.throws(run, { code: 'ERR_DISPOSED', message: /parameters\[1\]\.grad/ });
});
