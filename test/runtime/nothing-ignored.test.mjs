// Walks the declarations of both entry points: no call ignores an argument, and no assignment is ignored.
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';
import { declaredIn } from '../helpers/declarations.mjs';
import { exportsOf } from '../helpers/exports.mjs';
import test from '../helpers/test.mjs';

const device = 'cpu';
const group = await ws.initProcessGroup({ rank: 0, worldSize: 1, device });
const parameters = () => [ws.parameter(ws.zeros([2], { device }))];

/** One of each class whose constructor needs arguments, or is not public. */
const INSTANCES = {
  Tensor: () => ws.zeros([2], { device }),
  Stream: () => new ws.Stream(device),
  StreamEvent: () => ws.currentStream(device).record(),
  Graph: () => ws.Graph.capture(() => 1, device),
  OpResults: () => INSTANCES.SyncBatchNorm().forward(ws.zeros([2, 2], { device })),
  ProcessGroup: () => group,
  RandomGenerator: () => new ws.RandomGenerator(1, { device }),
  SyncBatchNorm: () => new ws.SyncBatchNorm(2, { device }),
  FusedAdam: () => new ws.FusedAdam(parameters()),
  ParamGroup: () => new ws.FusedAdam(parameters()).paramGroups[0],
  ShardedAdam: () => new ws.ShardedAdam(parameters()),
  Linear: () => new nn.Linear(2, 2, { device }),
  Conv2d: () => new nn.Conv2d(2, 2, 1, { device }),
  MaxPool2d: () => new nn.MaxPool2d(2),
  Embedding: () => new nn.Embedding(2, 2, { device }),
  BatchNorm: () => new nn.BatchNorm(2, { device }),
  LayerNorm: () => new nn.LayerNorm(2, { device }),
  Dropout: () => new nn.Dropout(0.5, { device }),
};

const ENTRIES = { warpstep: ws, 'warpstep/nn': nn };
const api = Object.entries(ENTRIES)
  .flatMap(([entry, namespace]) => declaredIn(entry).map((item) => ({ ...item, value: namespace[item.name] })))
  // It is an ordinary Error, and behaves as those do.
  .filter(({ name }) => name !== 'WarpstepError');
const classes = api.filter(({ members }) => members);
const instanceOf = ({ name, value: Class }) => INSTANCES[name]?.() ?? new Class();

const assignSloppily = new Function('object', 'key', 'value', 'object[key] = value;');

async function refuses(action, message = /./) {
  try {
    await action();
  } catch (error) {
    return error.code === 'ERR_INVALID_ARGUMENT' && message.test(error.message);
  }
  return false;
}

/** The names of the attempts, each [name, action, message], that are not refused. */
async function notRefused(attempts) {
  const names = [];
  for (const [name, action, message] of attempts) if (!(await refuses(action, message))) names.push(name);
  return names;
}

test('everything that is exported is declared', (t) => {
  for (const [entry, namespace] of Object.entries(ENTRIES)) {
    const declared = declaredIn(entry).map(({ name }) => name);
    t.deepEqual(
      exportsOf(namespace).filter((name) => !declared.includes(name)),
      [],
    );
  }
});

test('every function, constructor and method refuses a stray argument', async (t) => {
  const attempt = (name, arity, call) => {
    if (arity === undefined) return [];
    const args = [...Array(arity === Infinity ? 0 : arity), 'stray'];
    return [[name, () => call(...args), /'stray'/]];
  };
  const methods = (owner, members, receiver) =>
    members.flatMap(({ name, arity }) => attempt(`${owner}.${name}`, arity, (...args) => receiver()[name](...args)));
  const attempts = api.flatMap((item) => {
    const { name, arity, value, statics, members } = item;
    if (!members) return attempt(name, arity, value);
    // Some classes are exported as types alone. Tensors and events have no constructor for users, and say so.
    const isMadeByUsers = value !== undefined && !['Tensor', 'StreamEvent'].includes(name);
    return [
      ...attempt(`new ${name}`, isMadeByUsers ? arity : undefined, (...args) => new value(...args)),
      ...methods(name, statics, () => value),
      ...methods(name, members, () => instanceOf(item)),
    ];
  });
  const names = attempts.map(([name]) => name);
  for (const name of ['add', 'new FusedAdam', 'Graph.capture', 'Tensor.slice', 'Linear.forward', 'Linear.train'])
    t.true(names.includes(name), name);
  t.deepEqual(await notRefused(attempts), []);
});

test('every property refuses a value that it could not use, in sloppy mode too', async (t) => {
  const attempts = classes.flatMap((item) =>
    item.members
      .filter(({ arity }) => arity === undefined)
      .map(({ name }) => [`${item.name}.${name}`, () => assignSloppily(instanceOf(item), name, 'junk')]),
  );
  t.true(attempts.some(([name]) => name === 'Dropout.p'));
  t.deepEqual(await notRefused(attempts), []);
});

test('a layer, optimizer or generator refuses a property that it does not have', async (t) => {
  const configurable = classes.filter(({ name, members }) => {
    return name !== 'Module' && members.some((member) => member.name === 'stateDict');
  });
  const attempts = configurable.flatMap((item) =>
    ['lr', 'stride', 'activation', 'requiresGrad'].map((key) => [
      `${item.name}.${key}`,
      () => assignSloppily(instanceOf(item), key, 0),
    ]),
  );
  t.true(attempts.some(([name]) => name === 'FusedAdam.lr'));
  t.deepEqual(await notRefused(attempts), []);
});
