// Two network namespaces, joined by a virtual cable, stand in for two machines. Making them takes root.
import { execFileSync, spawnSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { LAUNCHER, Program } from '../helpers/ranks-launcher.mjs';
import { PATIENCE_MS } from '../helpers/patience.mjs';
import { fixturePath } from '../helpers/ranks-process.mjs';
import test from '../helpers/test.mjs';

const NAMES = [0, 1].map((node) => `warpstep-${process.pid}-${node}`);
// Reserved for documentation, and reachable only inside the namespaces.
const ADDRESSES = ['192.0.2.1', '192.0.2.2'];
const ON_CPU = { WARPSTEP_DEVICE: 'cpu', WARPSTEP_TIMEOUT_MS: String(PATIENCE_MS / 2) };
const REPORT = fixturePath('report.mjs');

const ip = (...args) => execFileSync('ip', args, { timeout: PATIENCE_MS });

const permitted = process.getuid() === 0 && spawnSync('ip', ['netns', 'add', NAMES[0]]).status === 0;
const namespaceTest = permitted ? test : test.skip;

if (permitted) {
  process.on('exit', () => NAMES.forEach((name) => spawnSync('ip', ['netns', 'delete', name])));
  ip('netns', 'add', NAMES[1]);
  ip('-n', NAMES[0], 'link', 'add', 'cable', 'type', 'veth', 'peer', 'name', 'cable', 'netns', NAMES[1]);
  for (const [node, name] of NAMES.entries()) {
    ip('-n', name, 'address', 'add', `${ADDRESSES[node]}/24`, 'dev', 'cable');
    for (const link of ['cable', 'lo']) ip('-n', name, 'link', 'set', link, 'up');
  }
}

const startIn = (t, node, command, env) =>
  new Program(t, ['ip', 'netns', 'exec', NAMES[node], ...command], { ...ON_CPU, ...env });

function launchIn(t, node, token, nproc) {
  const options = ['--nproc', nproc, '--nnodes', 2, '--node-rank', node, '--address', ADDRESSES[0]];
  return startIn(t, node, [...LAUNCHER, ...options, REPORT], { WARPSTEP_TOKEN: token });
}

/** The ports that the second machine gives to sockets which name none. */
function setOutgoingPorts(t, low, high) {
  const set = (range) => ip('netns', 'exec', NAMES[1], 'sysctl', '--write', `net.ipv4.ip_local_port_range=${range}`);
  set(`${low} ${high}`);
  t.teardown(() => set('32768 60999'));
}

namespaceTest('a run spans two machines with a token, after one with a wrong token is turned away', async (t) => {
  const token = randomUUID();
  const first = launchIn(t, 0, token, 2);
  const stranger = await launchIn(t, 1, 'another token', 2).assertExit(t, 1);
  t.regex(stranger.stderr, /token differs/);

  const second = launchIn(t, 1, token, 2);
  await Promise.all([first, second].map((node) => node.assertExit(t, 0)));
  t.deepEqual(
    [...first.reports(), ...second.reports()].map(({ rank, ranks, ranksOfHalf }) => [rank, ranks, ranksOfHalf]),
    [0, 1, 2, 3].map((rank) => [rank, [0, 1, 2, 3], [rank % 2, 2 + (rank % 2)]]),
  );
  for (const { output } of [first, second, stranger]) t.false(output.includes(token));
});

namespaceTest('without a token, no rank listens or connects beyond loopback', async (t) => {
  for (const node of [0, 1]) {
    const env = { RANK: String(node), WORLD_SIZE: '2', MASTER_ADDR: ADDRESSES[0] };
    const rank = await startIn(t, node, [process.execPath, REPORT], env).assertExit(t, 1);
    t.regex(rank.stderr, /not loopback.*WARPSTEP_TOKEN/);
  }
});

namespaceTest('a rank that waits for rank 0 does not connect to itself', async (t) => {
  const PORT = 40000;
  setOutgoingPorts(t, PORT, PORT);
  const env = { RANK: '1', WORLD_SIZE: '2', MASTER_PORT: String(PORT), WARPSTEP_TIMEOUT_MS: '500' };
  const rank = await startIn(t, 1, [process.execPath, REPORT], env).assertExit(t, 1);
  t.regex(rank.stderr, new RegExp(`rank 0.*initProcessGroup on 127.0.0.1 port ${PORT}`));
});

namespaceTest('the launcher takes a spare port, and an outgoing one only when no spare one is free', async (t) => {
  const SPARE = 65535;
  setOutgoingPorts(t, 1024, SPARE - 1);
  const chosenPort = async () => {
    const job = await startIn(t, 1, [...LAUNCHER, '--nproc', 1, fixturePath('environment.mjs')]).assertExit(t, 0);
    return Number(job.reports()[0].env.MASTER_PORT);
  };
  t.is(await chosenPort(), SPARE);

  const holdSpare = `net.createServer().listen(${SPARE}, '127.0.0.1', () => console.log('listening'))`;
  await startIn(t, 1, [process.execPath, '--eval', holdSpare]).printed(/listening/g);
  t.true((await chosenPort()) < SPARE);
});

namespaceTest('the launcher refuses an address that its machine does not have', async (t) => {
  const command = [...LAUNCHER, '--nproc', 2, '--address', ADDRESSES[0], REPORT];
  const { stderr } = await startIn(t, 1, command).assertExit(t, 2);
  t.regex(stderr, /cannot listen at '192\.0\.2\.1'.*EADDRNOTAVAIL/);
});
