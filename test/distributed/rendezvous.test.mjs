// Who may join. Whoever is turned away must not disturb the job, before it has formed or after.
import { existsSync, readFileSync } from 'node:fs';
import * as ws from 'warpstep';
import { assertRejects } from '../helpers/assertions.mjs';
import { Random } from '../helpers/random.mjs';
import { assertRanksFail, rankTests } from '../helpers/ranks.mjs';
import { holdPort } from '../helpers/ranks-process.mjs';
import { frame, HEADER_BYTES, hello, LARGEST_PAYLOAD, mutate, TYPES, visit } from '../helpers/ranks-wire.mjs';

const REFUSED = 'ERR_INVALID_ARGUMENT';
const join = ({ join }, invitation) => join(invitation);

/** Calls `intrude(t, job)` while rank 0 waits for the others, and again once the group has formed. */
const undisturbedBy = (intrude, given) => async (t, world) => {
  await world.run(({ leave }) => leave());
  const invitation = given ?? (await world.invitation());
  const job = { ...invitation, worldSize: world.size };
  const hosting = world.ranks[0].run(join, invitation);
  hosting.catch(() => undefined);
  await intrude(t, job, false);
  await Promise.all([hosting, ...world.without(0).map((rank) => rank.run(join, invitation))]);
  await intrude(t, job, true);
  const total = (world.size * (world.size + 1)) / 2;
  t.deepEqual(await world.run(({ rollCall }) => rollCall()), Array(world.size).fill(total));
};

function assertRefused(t, options, message) {
  return assertRejects(t, ws.initProcessGroup({ device: 'cpu', rank: 1, ...options }), REFUSED, message);
}

/** Rank 0 ends the connection, having sent a refusal or its challenge at most. */
async function assertDropped(t, port, bytes, { halfClose = false } = {}) {
  const { socket, closed } = await visit(t, port);
  socket[halfClose ? 'end' : 'write'](bytes);
  const reply = await closed();
  const isRefusal = () =>
    [TYPES.failure, TYPES.challenge].includes(reply.readUInt16LE(4)) &&
    reply.length === HEADER_BYTES + reply.readUInt32LE(24);
  t.true(reply.length === 0 || isRefusal(), `${bytes.subarray(0, 80).toString('hex')} got ${reply.toString('hex')}`);
}

async function assertTokenRefused(t, port, greeting) {
  const { socket, closed } = await visit(t, port);
  socket.write(greeting);
  t.regex(String(await closed()), /turned this process away: its token differs/);
}

const intrusions = {
  async 'a wrong token'(t, job) {
    for (const token of [`${job.token}x`, '']) {
      const { message } = await assertRefused(t, { ...job, token }, /token/);
      t.false(message.includes(job.token));
    }
  },

  async 'a duplicate rank or another world size'(t, job, formed) {
    await assertRefused(t, { ...job, worldSize: job.worldSize + 1 }, /world size/);
    await assertRefused(t, { ...job, rank: 0 }, /another rank 0/);
    await assertDropped(t, job.port, await hello(t, job.worldSize, job));
    if (formed) await assertRefused(t, job, /duplicate/);
  },

  async garbage(t, { port }) {
    const random = new Random(3);
    await assertDropped(t, port, Buffer.from('GET / HTTP/1.1\r\nHost: localhost\r\n\r\n'));
    await assertDropped(t, port, Buffer.from(random.integers(100_000, 0, 256)));
    await assertDropped(t, port, frame({ type: TYPES.failure, payload: Buffer.from('stop') }));
    await assertDropped(t, port, frame({ type: TYPES.left, rank: 1 }));
  },

  async 'an oversized frame'(t, { port, worldSize }) {
    for (const length of [65, LARGEST_PAYLOAD + 1, 2n ** 32n, 2n ** 64n - 1n])
      await assertDropped(t, port, frame({ type: TYPES.hello, rank: 1, a: worldSize, length }));
  },

  async 'a silent connection'(t, job) {
    const [, stalled] = await Promise.all(Array.from({ length: 20 }, () => visit(t, job.port)));
    stalled.socket.write((await hello(t, 1, job)).subarray(0, 40));
  },

  async 'mutated greetings'(t, { port, worldSize, token }, formed) {
    const random = new Random(11);
    // Until the group has formed, a harmless change to a right greeting would be a right greeting.
    const original = await hello(t, 1, { port, worldSize, token: formed ? token : 'another token' });
    const attempt = () => assertDropped(t, port, mutate(original, random), { halfClose: true });
    for (let round = 0; round < 10; round++) await Promise.all(Array.from({ length: 20 }, attempt));
  },
};

const allIntrusions = async (...args) => {
  for (const intrude of Object.values(intrusions)) await intrude(...args);
};

/** The local addresses of the TCP sockets that listen on a port, as Linux prints them. */
function listenersOn(port) {
  const tables = ['tcp', 'tcp6'].map((name) => `/proc/net/${name}`).filter((path) => existsSync(path));
  const rows = tables.flatMap((path) => [...readFileSync(path, 'utf8').matchAll(/^ *\d+: (\w+):(\w+) \S+ 0A /gm)]);
  return rows.filter((row) => parseInt(row[2], 16) === port).map((row) => row[1]);
}

rankTests(
  { cpu: [2] },
  Object.fromEntries(
    Object.entries(intrusions).map(([name, intrude]) => [
      `the job is not disturbed by ${name}`,
      undisturbedBy(intrude),
    ]),
  ),
);

rankTests(
  { cpu: [3, 4], gpu: [2, 3] },
  { 'the job is not disturbed by any kind of intrusion': undisturbedBy(allIntrusions) },
);

rankTests(
  { cpu: [2] },
  {
    'the rendezvous listens on loopback alone': undisturbedBy(async (t, { port }) => {
      await visit(t, port);
      t.deepEqual(listenersOn(port), ['0100007F']);
    }),

    'a flood of silent connections is cut back, oldest first': undisturbedBy(async (t, { port }) => {
      const oldest = await visit(t, port);
      for (let count = 0; count < 200; count++) await visit(t, port);
      t.is((await oldest.closed()).length, 0);
    }),

    async 'a hello that was recorded in one job is turned away by the next with that token'(t, world) {
      const invitation = await world.invitation();
      let recorded;
      await undisturbedBy(async (t, job) => (recorded ??= await hello(t, 1, job)), invitation)(t, world);
      await undisturbedBy((t, { port }) => assertTokenRefused(t, port, recorded), invitation)(t, world);
    },

    "one rank's hello does not admit another": undisturbedBy(async (t, job) => {
      const renumbered = await hello(t, 0, job);
      renumbered.writeUInt16LE(1, 6);
      await assertTokenRefused(t, job.port, renumbered);
    }),

    async 'on loopback no token is needed, and a name will do for the address'(t, world) {
      await world.join({ token: undefined, address: 'localhost' });
      t.deepEqual(await world.run(({ rollCall }) => rollCall()), [3, 3]);
    },

    async 'a port that something else holds is named on both ranks'(t, world) {
      const argument = await world.invitation();
      const server = await holdPort(argument.port);
      t.teardown(() => server.close());
      const message = new RegExp(`port ${argument.port}`);
      await assertRanksFail(t, [world.ranks[0]], join, { code: REFUSED, message, argument });
      await assertRanksFail(t, [world.ranks[1]], join, { code: 'ERR_PEER_LOST', message, argument });
    },
  },
);
