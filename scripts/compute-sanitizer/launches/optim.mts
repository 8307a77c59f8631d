import * as ws from 'warpstep';
import { FLOATS, make } from '../tensors.mjs';

function optimizers() {
  const states = FLOATS.flatMap((dtype) =>
    [
      [4096, 0],
      [2051, 0],
      [2051, 1],
    ].map(([size, offset]) => {
      const [value, grad] = [make([size], dtype, offset), make([size], dtype, offset)];
      const [m, v] = [0, 1].map(() => make([size], dtype === 'float64' ? dtype : 'float32'));
      return { value, grad, m, v, copy: make([size], 'float8_e5m2', offset) };
    }),
  );
  for (const optimizer of [new ws.FusedAdam(states), new ws.ShardedAdam(states, { skipNonFinite: false })]) {
    for (const { value } of states) value.fill(1);
    optimizer.step();
    optimizer.paramGroups[0].frozen = true;
    optimizer.step();
    optimizer.zeroGrad();
  }
  const flag = make([], 'int32');
  states[0].grad.fill(Infinity);
  ws.adamStep(states, { step: 1 });
  ws.reversibleAdamStep(states, { step: 2, flag });
  ws.undoAdamStep(states, { step: 2, onlyIf: flag });
  const [grads, values] = [states.map(({ grad }) => grad), states.map(({ copy }) => copy)];
  ws.checkFinite([...grads, ...values], flag);
  ws.copyMany(grads, values);
  const halves = states.filter(({ value }) => value.dtype.endsWith('16'));
  const [wider, bytes] = [halves.map(({ value }) => value), halves.map(({ copy }) => copy)];
  ws.copyMany(bytes, wider);
  ws.copyMany(wider, bytes);
  for (const bad of [NaN, Infinity]) {
    states[0].grad.fill(bad);
    using optimizer = new ws.FusedAdam(states, { lossScale: 'dynamic' });
    optimizer.step();
  }
}

optimizers();
