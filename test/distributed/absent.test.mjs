import { ALL_SIZES, assertRanksFail, naming, rankTests } from '../helpers/ranks.mjs';

const missing = (absent) => async (t, world) => {
  const argument = await world.invitation({ timeoutMs: world.shortTimeoutMs });
  const join = ({ join }, invitation) => join(invitation);
  await assertRanksFail(t, world.without(absent), join, { code: 'ERR_TIMEOUT', message: naming(absent), argument });
};

rankTests(ALL_SIZES, { 'a rank that never arrives gives the others an ERR_TIMEOUT that names it': missing(1) });

rankTests(
  { cpu: [2] },
  {
    async 'so does a rank 0 that never listens, and a later attempt succeeds'(t, world) {
      await missing(0)(t, world);
      await world.join();
      t.deepEqual(await world.run(({ rollCall }) => rollCall()), [3, 3]);
    },
  },
);
