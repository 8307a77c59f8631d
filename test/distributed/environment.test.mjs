// Groups that are described by the environment: no launcher at all, ours, and torchrun.
import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import test from 'ava';
import { cpuTest, deviceTest } from '../helpers/devices.mjs';
import { launch, launchOn, Program } from '../helpers/ranks-launcher.mjs';
import { PATIENCE_MS } from '../helpers/patience.mjs';
import { fixturePath, freePort, holdPort } from '../helpers/ranks-process.mjs';

const REPORT = fixturePath('report.mjs');
const ON_CPU = { WARPSTEP_DEVICE: 'cpu', WARPSTEP_TIMEOUT_MS: String(PATIENCE_MS / 2) };

const startAlone = (t, env) => new Program(t, [process.execPath, REPORT], { ...ON_CPU, ...env });

async function assertFormsGroup(t, programs, worldSize, device = 'cpu') {
  for (const program of programs) await program.assertExit(t, 0);
  const ranks = [...Array(worldSize).keys()];
  t.deepEqual(
    programs.flatMap((program) => program.reports()),
    ranks.map((rank) => ({ rank, worldSize, device, ranks, ranksOfHalf: ranks.filter((r) => r % 2 === rank % 2) })),
  );
}

cpuTest('with no variables set, a script is a world of one', (t) => assertFormsGroup(t, [startAlone(t)], 1));

deviceTest('warpstep run forms a group', (t, device) =>
  assertFormsGroup(t, [launchOn(t, device, 3, [REPORT])], 3, device),
);

cpuTest('two launchers form one group', async (t) => {
  const options = ['--nproc', 2, '--nnodes', 2, '--address', '127.0.0.1', '--port', await freePort()];
  const start = (node) => launch(t, [...options, '--node-rank', node, REPORT], { ...ON_CPU, WARPSTEP_TOKEN: 'ours' });
  await assertFormsGroup(t, [start(0), start(1)], 4);
});

cpuTest("under torchrun's variables, ranks meet beside the port that its store holds", async (t) => {
  const port = await freePort();
  const store = await holdPort(port);
  t.teardown(() => store.close());
  store.on('connection', () => t.fail('a rank connected to the store'));
  const common = { TORCHELASTIC_RUN_ID: 'none', WORLD_SIZE: '2', LOCAL_WORLD_SIZE: '2', MASTER_PORT: String(port) };
  const start = (rank) => startAlone(t, { ...common, MASTER_ADDR: 'localhost', RANK: rank, LOCAL_RANK: rank });
  await assertFormsGroup(t, ['0', '1'].map(start), 2);
});

const hasTorchrun = process.env.PATH.split(delimiter).some((folder) => existsSync(join(folder, 'torchrun')));

(hasTorchrun ? test : test.skip)('torchrun --no-python forms a group', async (t) => {
  const meeting = ['--master-addr', '127.0.0.1', '--master-port', await freePort()];
  const command = ['torchrun', '--no-python', '--nproc-per-node', 2, ...meeting, process.execPath, REPORT];
  await assertFormsGroup(t, [new Program(t, command, ON_CPU)], 2);
});

cpuTest('a wrong variable is named', async (t) => {
  const cases = [
    [{ WORLD_SIZE: 'two' }, /WORLD_SIZE.*'two'/],
    [{ WORLD_SIZE: '2' }, /RANK/],
    [{ WORLD_SIZE: '2', RANK: '2' }, /RANK.*from 0 to 1/],
    [{ MASTER_PORT: '70000' }, /MASTER_PORT/],
    [{ WORLD_SIZE: '2', RANK: '0', MASTER_ADDR: '0.0.0.0' }, /at which the other ranks reach rank 0/],
    [{ WARPSTEP_TIMEOUT_MS: '0' }, /WARPSTEP_TIMEOUT_MS/],
  ];
  for (const [env, message] of cases) t.regex((await startAlone(t, env).assertExit(t, 1)).stderr, message);
});
