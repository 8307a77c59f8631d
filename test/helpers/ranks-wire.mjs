// Speaks the control channel of native/group/wire.h to a rendezvous that the test has set up on loopback.
import { createHmac } from 'node:crypto';
import { once } from 'node:events';
import { connect } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { PATIENCE_MS } from './patience.mjs';
import { withinPatience } from './ranks-process.mjs';

export const TYPES = { hello: 1, roster: 2, part: 3, failure: 4, progress: 5, left: 6, ping: 7, challenge: 8 };
export const HEADER_BYTES = 32;
export const LARGEST_PAYLOAD = 1 << 20;
const MAGIC = 0x32535057;

export function frame({ type, rank = 0, a = 0, b = 0, payload = Buffer.alloc(0), length = payload.length }) {
  const header = Buffer.alloc(HEADER_BYTES);
  header.writeUInt32LE(MAGIC, 0);
  header.writeUInt16LE(type, 4);
  header.writeUInt16LE(rank, 6);
  [a, b, length].forEach((field, i) => header.writeBigUInt64LE(BigInt(field), 8 + 8 * i));
  return Buffer.concat([header, payload]);
}

/** The greeting that a rank sends to the job on `port`. Options: port, token, worldSize. */
export async function hello(t, rank, { port, token, worldSize }) {
  const { socket, closed } = await visit(t, port);
  socket.write(frame({ type: TYPES.challenge }));
  const challenge = (await closed()).subarray(HEADER_BYTES);
  const answer = createHmac('sha256', token).update(challenge).update(`rank ${rank}`).digest();
  return frame({ type: TYPES.hello, rank, a: worldSize, payload: answer });
}

/** A copy with a few bytes changed, which may also be cut short or lengthened. */
export function mutate(bytes, random) {
  const copy = Buffer.from(bytes);
  for (let changes = random.integer(1, 4); changes > 0; changes--)
    copy[random.integer(0, copy.length)] = random.pick([0, 1, 0x7f, 0xff, random.bits() & 0xff]);
  const tail = Buffer.from(random.integers(random.integer(1, 100), 0, 256));
  return random.pick([copy, copy, copy.subarray(0, random.integer(1, copy.length)), Buffer.concat([copy, tail])]);
}

/** Waits for rank 0 to listen. `closed()` resolves to all that it sent, once the connection has ended. */
export async function visit(t, port) {
  const deadline = performance.now() + PATIENCE_MS;
  for (;;) {
    const socket = connect(port, '127.0.0.1');
    const refusal = await once(socket, 'connect').then(
      () => undefined,
      (error) => error,
    );
    if (!refusal) {
      t.teardown(() => socket.destroy());
      const pieces = [];
      // Being turned away can take the form of a reset.
      socket.on('data', (piece) => pieces.push(piece)).on('error', () => undefined);
      const ended = new Promise((resolve) => socket.on('close', () => resolve(Buffer.concat(pieces))));
      return { socket, closed: () => withinPatience(ended, () => 'rank 0 to end a connection') };
    }
    if (refusal.code !== 'ECONNREFUSED' || performance.now() > deadline) throw refusal;
    await sleep(10);
  }
}
