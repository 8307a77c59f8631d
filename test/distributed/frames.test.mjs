// A peer that has the token but sends broken frames: a rank must answer with an error, and never crash or hang.
import { on, once } from 'node:events';
import { createServer } from 'node:net';
import { Random } from '../helpers/random.mjs';
import { assertRanksFail, rankTests } from '../helpers/ranks.mjs';
import { PATIENCE_MS } from '../helpers/patience.mjs';
import { frame, hello, LARGEST_PAYLOAD, mutate, TYPES, visit } from '../helpers/ranks-wire.mjs';

const ROUNDS = 60;
// Steps, replays and turn, after two calls.
const POSITION = Buffer.from(BigUint64Array.of(2n, 0n, 2n).buffer);
// A Failure frame carries a code of its own.
const ANY_FAILURE = [
  'ERR_PEER_LOST',
  'ERR_TIMEOUT',
  'ERR_COLLECTIVE_MISMATCH',
  'ERR_INVALID_ARGUMENT',
  'ERR_CUDA',
  'ERR_DEVICE_UNAVAILABLE',
];

const FULL_ROSTER = frame({ type: TYPES.roster, payload: Buffer.of(1, 1) });

/** The hub keeps nothing for a rank that has yet to join, so a peer waits for this before it speaks. */
async function fullRoster(socket) {
  let heard = Buffer.alloc(0);
  for await (const [piece] of on(socket, 'data')) {
    heard = Buffer.concat([heard, piece]);
    if (heard.includes(FULL_ROSTER)) return;
  }
}

/** What `rank` sends to join, to sum one float32, and then to end the conversation with a call that differs. */
function framesOf(rank) {
  const agreement = (turn, call) => frame({ type: TYPES.part, rank, b: turn, payload: Buffer.from(`${call}\0`) });
  return [
    FULL_ROSTER,
    agreement(0, 'initProcessGroup on the CPU'),
    agreement(1, 'allReduce (sum) of float32 []'),
    frame({ type: TYPES.progress, rank, a: 1, payload: POSITION }),
    frame({ type: TYPES.part, rank, a: 1, payload: Buffer.from(Float32Array.of(rank + 1).buffer) }),
    frame({ type: TYPES.progress, rank, a: 1, b: 1, payload: POSITION }),
    agreement(2, 'barrier'),
  ];
}

/** One frame is mutated, and may have been replaced by one of another type first. */
function brokenFramesOf(rank, random) {
  const frames = framesOf(rank);
  const place = random.integer(0, frames.length);
  const stray = frame({ type: random.integer(0, 10), rank: random.integer(0, 3), payload: Buffer.from('stray') });
  return frames.with(place, mutate(random.pick([frames[place], frames[place], stray]), random));
}

/** Ends in an error in any case, since the peer never makes the second call. */
async function joinAndSumTwice(context, invitation) {
  context.sum = undefined;
  try {
    await context.join(invitation);
    context.sum = await context.rollCall();
    await context.rollCall();
  } finally {
    await context.leave();
  }
}

/** The real rank meets a peer that sends `frames`, and hangs up after `lingerMs`. Resolves to its first sum. */
async function confront(t, world, real, frames, { code = ANY_FAILURE, lingerMs = 150 } = {}) {
  const argument = await world.invitation();
  const send = (socket, bytes) => {
    socket.write(Buffer.concat(bytes));
    setTimeout(() => socket.end(), lingerMs).unref();
  };
  const answer = (socket, request) => {
    if (request.readUInt16LE(4) !== TYPES.challenge) send(socket, frames);
    else socket.end(frame({ type: TYPES.challenge, payload: Buffer.alloc(32) }));
  };
  const hub = createServer((socket) =>
    socket.on('error', () => undefined).once('data', (request) => answer(socket, request)),
  );
  if (real === 1) await once(hub.listen(argument.port, '127.0.0.1'), 'listening');
  const failed = assertRanksFail(t, [world.ranks[real]], joinAndSumTwice, { code, argument });
  if (real === 0) {
    const { socket } = await visit(t, argument.port);
    socket.write(await hello(t, 1, { ...argument, worldSize: 2 }));
    await fullRoster(socket);
    send(socket, frames);
  }
  await failed.finally(() => hub.close());
  return world.ranks[real].run(({ sum }) => sum);
}

const survivingMutations = (real) => async (t, world) => {
  const random = new Random(21 + real);
  for (let round = 0; round < ROUNDS; round++) await confront(t, world, real, brokenFramesOf(1 - real, random));
  await world.join();
  t.deepEqual(await world.run(({ rollCall }) => rollCall()), [3, 3]);
};

rankTests(
  { cpu: [2] },
  {
    async 'the frames that these tests mutate are a real conversation'(t, world) {
      t.is(await confront(t, world, 0, framesOf(1), { code: 'ERR_COLLECTIVE_MISMATCH', lingerMs: PATIENCE_MS }), 3);
    },

    'rank 0 survives mutated frames from a member': survivingMutations(0),

    'a member survives mutated frames from rank 0': survivingMutations(1),

    async 'a member that announces an oversized frame is dropped'(t, world) {
      const argument = await world.invitation();
      const failed = assertRanksFail(t, [world.ranks[0]], joinAndSumTwice, { code: 'ERR_PEER_LOST', argument });
      const { socket, closed } = await visit(t, argument.port);
      socket.write(await hello(t, 1, { ...argument, worldSize: 2 }));
      await fullRoster(socket);
      socket.write(frame({ type: TYPES.part, rank: 1, length: LARGEST_PAYLOAD + 1 }));
      await Promise.all([failed, closed()]);
    },
  },
);
