// Chooses the port at which the ranks of one machine meet.
import { randomInt } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { invalid, messageOf, show } from '../../runtime/errors.js';
import { OP } from './options.js';

// Services mostly listen below it.
const LOWEST_PORT = 10000;
const HIGHEST_PORT = 65535;

/** Ports that the system hands out come last: any socket, NCCL's too, could be given one before rank 0 listens. */
function* candidates(): Generator<number> {
  const [low, high] = readFileSync('/proc/sys/net/ipv4/ip_local_port_range', 'utf8').split(/\s+/).map(Number);
  const all = Array.from({ length: HIGHEST_PORT - LOWEST_PORT + 1 }, (_, i) => LOWEST_PORT + i);
  for (const handedOut of [false, true]) {
    const ports = all.filter((port) => (port >= low && port <= high) === handedOut);
    // At random, so that jobs which start together choose apart.
    while (ports.length > 0) yield* ports.splice(randomInt(ports.length), 1);
  }
}

export async function freePort(address: string): Promise<number> {
  for (const port of candidates()) {
    const server = createServer((socket) => socket.destroy()).listen(port, address);
    try {
      await once(server, 'listening');
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === 'EADDRINUSE') continue;
      throw invalid(OP, `cannot listen at ${show(address)}: ${messageOf(error)}`);
    }
    await once(server.close(), 'close');
    return port;
  }
  throw invalid(OP, `no port from ${LOWEST_PORT} up is free at ${show(address)}`);
}
