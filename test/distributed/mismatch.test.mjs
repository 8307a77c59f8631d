import { ALL_SIZES, assertRanksFail, naming, rankTests } from '../helpers/ranks.mjs';
import { assertSurvival, startTraining } from '../helpers/ranks-survival.mjs';

const CODE = 'ERR_COLLECTIVE_MISMATCH';

/** `action` is told whether its rank is the last one, which differs from the others. Both sides must be named. */
const disagreeing =
  (action, ...sides) =>
  async (t, world) => {
    await world.join();
    await world.run((context) => void (context.odd = context.rank === context.worldSize - 1));
    const message = [...sides, naming(0), naming(world.size - 1)];
    await assertRanksFail(t, world.ranks, action, { code: CODE, message });
  };

rankTests(ALL_SIZES, {
  'an allGather of lengths 2 and 3 fails on every rank': disagreeing(
    ({ ws, group, odd }) => void group.allGather(ws.zeros([odd ? 3 : 2])),
    /\[2\]/,
    /\[3\]/,
  ),

  'different dtypes of one width fail on every rank': disagreeing(
    ({ ws, group, odd }) => group.allReduce(ws.zeros([4], { dtype: odd ? 'int32' : 'float32' })),
    /int32/,
    /float32/,
  ),

  async 'different ops fail on every rank, which can then save and exit'(t, world) {
    await startTraining(world);
    const action = ({ group, rank, trainer }) => void (rank === 1 ? group.broadcast(trainer.inputs) : trainer.step());
    await assertRanksFail(t, world.ranks, action, { code: CODE, message: [/broadcast/, /SyncBatchNorm/] });
    await assertSurvival(t, world.ranks, CODE);
  },
});

// Ranks compare their calls on the host, in the same way whatever the device.
rankTests(
  { cpu: [3] },
  {
    'different reductions fail': disagreeing(
      ({ ws, group, odd }) => group.allReduce(ws.zeros([4]), { op: odd ? 'max' : 'sum' }),
      /max/,
      /sum/,
    ),

    'different roots fail': disagreeing(
      ({ ws, group, odd }) => group.broadcast(ws.zeros([4]), { root: odd ? 1 : 0 }),
      /from rank 1/,
    ),

    'an empty tensor against a full one fails': disagreeing(
      ({ ws, group, odd }) => group.allReduce(ws.zeros([odd ? 0 : 4])),
      /\[0\]/,
    ),

    'lists of one total size, cut differently, fail': disagreeing(
      ({ ws, group, odd }) => group.allReduce((odd ? [8, 8, 8, 16] : [8, 8, 16, 8]).map((size) => ws.zeros([size]))),
      /4 tensors/,
    ),

    'a barrier against a collective fails': disagreeing(
      ({ ws, group, odd }) => (odd ? group.barrier() : group.allReduce(ws.zeros([1]))),
      /barrier/,
    ),

    'a capture against a call fails': disagreeing(({ ws, group, odd }) => {
      const reduce = () => group.allReduce(ws.zeros([1]));
      return void (odd ? ws.Graph.capture(reduce) : reduce());
    }, /capture/),

    'batch norms of different widths fail': disagreeing(({ ws, odd }) => {
      const channels = odd ? 3 : 2;
      new ws.SyncBatchNorm(channels).forward(ws.zeros([4, channels]));
    }, /3 channels/),

    'optimizers over different parameters fail': disagreeing(({ ws, odd }) => {
      const [value, grad] = [0, 1].map(() => ws.zeros([odd ? 3 : 2]));
      new ws.ShardedAdam([{ value, grad }]);
    }, /ShardedAdam/),

    'optimizers that gather in different dtypes fail': disagreeing(({ group, odd, Trainer }) => {
      new Trainer(group, odd ? { gatherDType: 'float8_e5m2' } : {}).step();
    }, /float8_e5m2/),
  },
);
