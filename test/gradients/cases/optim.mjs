import * as ws from 'warpstep';

const zerosLike = ({ shape, dtype, device }) => ws.zeros(shape, { dtype, device });
const flagFor = ({ device }) => ws.zeros([1], { dtype: 'int32', device });
const of = (fn) => ({ shapes: [[3]], fn });

/** Once with the tensor as the value, and once as the gradient. */
const stepping = (step, optionsFor) => ({
  refuses: ['value', 'grad'].map((field) =>
    of((x) => {
      const state = { value: zerosLike(x), grad: zerosLike(x), m: zerosLike(x), v: zerosLike(x), [field]: x };
      step([state], { step: 1, ...optionsFor(x) });
    }),
  ),
});

const optimizing = (Optimizer) => ({
  refuses: of((x) => new Optimizer([ws.parameter(x)], { group: null }).step()),
});

export default {
  adamStep: stepping(ws.adamStep, () => ({})),
  reversibleAdamStep: stepping(ws.reversibleAdamStep, (x) => ({ flag: flagFor(x) })),
  undoAdamStep: stepping(ws.undoAdamStep, () => ({})),
  FusedAdam: optimizing(ws.FusedAdam),
  ShardedAdam: optimizing(ws.ShardedAdam),
  copyMany: { refuses: [of((x) => ws.copyMany([zerosLike(x)], [x])), of((x) => ws.copyMany([x], [zerosLike(x)]))] },
  checkFinite: { refuses: of((x) => ws.checkFinite([x], flagFor(x))) },
  save: 'gives host values',
  saveState: 'takes no tensor',
  loadState: 'takes no tensor',
  load: 'takes no tensor',
};
