// What happens when the card's memory runs out. One file, since these tests must take turns.
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { Worker } from 'node:worker_threads';
import * as ws from 'warpstep';
import { assertThrows } from './helpers/assertions.mjs';
import { cardBytes, emptyPool, fillCard, MIB, takeLastPages } from './helpers/card-memory.mjs';
import { fullCardTest } from './helpers/devices.mjs';
import { naming, World } from './helpers/ranks.mjs';

async function withCardFull(device, spareBytes, action) {
  // A capture needs some room to begin.
  const held = spareBytes > 0 ? fillCard(device, spareBytes) : [...fillCard(device, 32 * MIB), takeLastPages(device)];
  try {
    return await action();
  } finally {
    for (const holder of held) holder.dispose();
    emptyPool(device);
  }
}

async function withWorld(size, device, body) {
  const world = new World(size, device);
  try {
    await world.start();
    await body(world);
  } finally {
    await world.stop();
  }
}

async function assertGroupWorks(t, world) {
  const gather = async ({ ws, group, rank }) => [...(await group.allGather(ws.full([], rank)).read())];
  for (const gathered of await world.run(gather)) t.deepEqual(gathered, [0, 1]);
  t.deepEqual(await world.run(({ rollCall }) => rollCall()), [3, 3]);
}

fullCardTest('a request that fails leaves the free memory to other processes', (t, device) =>
  withWorld(2, device, (world) =>
    withCardFull(device, 2048 * MIB, async () => {
      assertThrows(t, () => ws.empty([4096 * MIB], { dtype: 'uint8', device }), 'ERR_OUT_OF_MEMORY');
      await world.join();
      await assertGroupWorks(t, world);
    }),
  ),
);

fullCardTest('running out of memory collects forgotten tensors before it fails', (t, device) =>
  withCardFull(device, 700 * MIB, async () => {
    for (let round = 0; round < 10; round++) ws.empty([256 * MIB], { dtype: 'uint8', device });
    t.is(await ws.full([], 7, { device }).item(), 7);
  }),
);

/** Gives the rank `firstCalls`, whose kernels lie in three modules that nothing has loaded yet. */
async function prepareFirstCalls(context) {
  const { ws } = context;
  const zeros = (shape, dtype) => ws.zeros(shape, { dtype });
  const [few, longRows, shortRows] = [zeros([4], 'float64'), zeros([2, 2 ** 18]), zeros([2 ** 16, 19])];
  const labels = zeros([2 ** 16], 'int32');
  context.firstCalls = [() => ws.exp(few), () => ws.softmax(longRows), () => ws.crossEntropy(shortRows, labels)];
  await ws.synchronize();
}

fullCardTest('ops that were first called on a full card work once it has room', (t, device) =>
  withWorld(1, device, async ({ ranks: [rank] }) => {
    await rank.run(prepareFirstCalls);
    await withCardFull(device, 0, async () => {
      for (const index of [0, 1, 2]) {
        const error = await rank.errorOf(({ firstCalls }, index) => void firstCalls[index](), index);
        t.log(error?.message ?? 'loaded');
        // Only a module with constants, such as that of float64 exp, is sure to need new memory.
        if (error || index === 0) t.is(error?.code, 'ERR_OUT_OF_MEMORY');
      }
    });
    const results = await rank.run(async ({ ws, firstCalls }) => {
      const graph = ws.Graph.capture(() => firstCalls.map((call) => call()));
      graph.replay();
      const firstValues = (tensors) => Promise.all(tensors.map(async (tensor) => (await tensor.read())[0]));
      return [await firstValues(graph.result), await firstValues(firstCalls.map((call) => call()))];
    });
    for (const [power, probability, loss] of results) {
      t.deepEqual([power, probability], [1, 2 ** -18]);
      t.true(Math.abs(loss - Math.log(19)) < 1e-5);
    }
  }),
);

async function withCardInWorkersPool(t, device, action) {
  await ws.zeros([], { device }).item();
  const worker = new Worker(new URL('fixtures/runtime/idle-pool.mjs', import.meta.url), { workerData: device });
  try {
    const [reservedBytes] = await once(worker, 'message');
    t.true(reservedBytes > cardBytes(device) / 2);
    await action();
  } finally {
    await worker.terminate();
    emptyPool(device);
  }
}

const lastOfManySevens = (device) =>
  ws.scope(() =>
    ws
      .full([1024 * MIB], 7, { device })
      .slice(0, -1)
      .to(),
  );

fullCardTest('memory that a worker has freed serves another thread', (t, device) =>
  withCardInWorkersPool(t, device, async () => t.is(await lastOfManySevens(device).item(), 7)),
);

fullCardTest('memory that a worker has freed serves a capture', (t, device) =>
  withCardInWorkersPool(t, device, async () => {
    const graph = ws.Graph.capture(() => lastOfManySevens(device), device);
    graph.replay();
    t.is(await graph.result.item(), 7);
    graph.dispose();
  }),
);

/** Leaves the whole card in the rank's pool, unused. */
async function fillAndFree({ ws, device, fillCard }) {
  for (const tensor of fillCard(device)) tensor.dispose();
  await ws.synchronize();
}

fullCardTest('memory that the pool has kept serves cuBLAS, new kernels and graphs', (t, device) =>
  withWorld(1, device, async (world) => {
    await world.run(fillAndFree);
    const [total] = await world.run(({ ws }) => {
      const ones = ws.full([64, 64], 1);
      const graph = ws.Graph.capture(() => ws.sum(ws.matmul(ones, ones)));
      graph.replay();
      return graph.result.item();
    });
    t.is(total, 64 ** 3);
  }),
);

fullCardTest('memory that the pools have kept serves NCCL', (t, device) =>
  withWorld(2, device, async (world) => {
    await withCardFull(device, 2048 * MIB, () => world.ranks[0].run(fillAndFree));
    await world.ranks[1].run(fillAndFree);
    await world.join();
    await assertGroupWorks(t, world);
  }),
);

/** Resolves to each rank's error, if it has one. */
async function tryToJoin(world) {
  const invitation = await world.invitation();
  return Promise.all(world.ranks.map((rank) => rank.errorOf(({ join }, options) => join(options), invitation)));
}

/** Either every rank has joined a group that works, or every rank was told who lacked memory and can try again. */
async function assertAllOrNone(t, world, errors) {
  t.log(errors[0]?.message ?? 'joined');
  if (errors.some(Boolean)) {
    const starved = errors.findIndex((error) => error?.code === 'ERR_OUT_OF_MEMORY');
    t.not(starved, -1, JSON.stringify(errors));
    t.regex(errors[starved].message, naming(starved));
    for (const error of errors) t.regex(error.message, /out of memory|too little free memory/);
    await world.join();
  }
  await assertGroupWorks(t, world);
}

// From too little for NCCL's buffers, through room for them but not for its kernels, to enough.
for (const spareMib of [0, 96, 256, 416, 640, 1536]) {
  fullCardTest(`with ${spareMib} MiB free, a group works or fails at its start`, (t, device) =>
    withWorld(2, device, async (world) => {
      const errors = await withCardFull(device, spareMib * MIB, () => tryToJoin(world));
      if (spareMib === 0) t.true(errors.every(Boolean));
      await assertAllOrNone(t, world, errors);
    }),
  );
}

// NCCL then goes on without the kernels that it has already failed to load.
for (const afterMs of [1000, 2000]) {
  fullCardTest(`with memory freed after ${afterMs} ms, a group works or fails at its start`, (t, device) =>
    withWorld(2, device, async (world) => {
      const { joining } = await withCardFull(device, 96 * MIB, () => sleep(afterMs, { joining: tryToJoin(world) }));
      await assertAllOrNone(t, world, await joining);
    }),
  );
}
