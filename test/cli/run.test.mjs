// What `warpstep run` gives its ranks, and what it does with their output.
import { createHash } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { launch } from '../helpers/ranks-launcher.mjs';
import { fixturePath } from '../helpers/ranks-process.mjs';
import test from '../helpers/test.mjs';

// It prints its environment, and opens no connection.
const ENVIRONMENT = fixturePath('environment.mjs');
const TWO_MACHINES = ['--nproc', 2, '--nnodes', 2, '--node-rank', 1, '--address', '127.0.0.1'];

const reportsOf = async (t, args, env) => (await launch(t, args, env).assertExit(t, 0)).reports();

test('--help lists every option', async (t) => {
  const { stdout } = await launch(t, ['--help']).assertExit(t, 0);
  for (const option of ['nproc', 'nnodes', 'node-rank', 'address', 'port', 'share-gpu', 'timeout-ms', 'grace-ms'])
    t.true(stdout.includes(`--${option} `), option);
});

test('a wrong command line is refused with its cause', async (t) => {
  const cases = [
    [[ENVIRONMENT], /--nproc is required/],
    [['--nproc', 2], /name the script/],
    [['--nproc', 0, ENVIRONMENT], /--nproc.*from 1 to 1024, got 0/],
    [['--nproc', '2x', ENVIRONMENT], /--nproc.*got '2x'/],
    [['--nprocs', 2, ENVIRONMENT], /--nprocs/],
    [['--nproc', 2, 'missing.js'], /no script at 'missing.js'/],
    [['--nproc', 2, '--port', 70000, ENVIRONMENT], /--port/],
    [['--nproc', 2, '--node-rank', 1, ENVIRONMENT], /--node-rank.*from 0 to 0/],
    [['--nproc', 2, '--nnodes', 1000, ENVIRONMENT], /--nproc times --nnodes/],
    [['--nproc', 2, '--nnodes', 2, ENVIRONMENT], /need --node-rank/],
    [['--nproc', 2, '--nnodes', 2, '--node-rank', 0, ENVIRONMENT], /need --address/],
    [[...TWO_MACHINES, ENVIRONMENT], /WARPSTEP_TOKEN/],
  ];
  for (const [args, message] of cases) {
    const { stdout, stderr } = await launch(t, args).assertExit(t, 2);
    t.regex(stderr, message);
    t.is(stdout, '');
  }
});

test('each rank gets its place in the world, whatever the launcher inherited', async (t) => {
  const stale = { RANK: '9', WORLD_SIZE: '10', MASTER_PORT: '1', TORCHELASTIC_RUN_ID: 'outer' };
  const reports = await reportsOf(t, ['--nproc', 3, '--timeout-ms=1234', ENVIRONMENT], stale);
  const { MASTER_PORT } = reports[0].env;
  t.is(reports.length, 3);
  t.true(MASTER_PORT > 1024);
  for (const [rank, { env, launcherHasAddon }] of reports.entries()) {
    t.like(env, { RANK: `${rank}`, LOCAL_RANK: `${rank}`, WORLD_SIZE: '3', LOCAL_WORLD_SIZE: '3' });
    t.like(env, { MASTER_ADDR: '127.0.0.1', MASTER_PORT, WARPSTEP_TIMEOUT_MS: '1234', TORCHELASTIC_RUN_ID: undefined });
    t.is(env.WARPSTEP_DEVICE, undefined);
    t.false(launcherHasAddon);
  }
});

const [low, high] = readFileSync('/proc/sys/net/ipv4/ip_local_port_range', 'utf8').split(/\s+/).map(Number);
const sparePortTest = low > 20000 || high < 60000 ? test : test.skip;

sparePortTest('the ranks meet on a port that the system gives to no other socket', async (t) => {
  for (let run = 0; run < 5; run++) {
    const [{ env }] = await reportsOf(t, ['--nproc', 1, ENVIRONMENT]);
    t.true(env.MASTER_PORT < low || env.MASTER_PORT > high, env.MASTER_PORT);
  }
});

test('one machine gets a new token for each run, on no command line', async (t) => {
  const [first, second] = await Promise.all([1, 2].map(() => reportsOf(t, ['--nproc', 2, ENVIRONMENT])));
  t.is(first[0].tokenHash, first[1].tokenHash);
  t.not(first[0].tokenHash, second[0].tokenHash);
  t.like(first[0], { tokenLength: 64, tokenOnCommandLine: false });
});

test("several machines number their ranks in turn, and use the environment's token", async (t) => {
  const token = 'a secret of this test';
  const run = await launch(t, [...TWO_MACHINES, ENVIRONMENT], { WARPSTEP_TOKEN: token }).assertExit(t, 0);
  t.false(run.output.includes(token));
  t.regex(run.stdout, /^\[rank 3\] /m);
  t.like(
    run.reports(),
    [0, 1].map((local) => ({
      env: {
        RANK: `${2 + local}`,
        LOCAL_RANK: `${local}`,
        WORLD_SIZE: '4',
        LOCAL_WORLD_SIZE: '2',
        MASTER_PORT: '29500',
      },
      tokenHash: createHash('sha256').update(token).digest('hex'),
      tokenOnCommandLine: false,
    })),
  );
});

test('--share-gpu puts the ranks on one GPU, as separate hosts to NCCL', async (t) => {
  for (const [given, expected] of Object.entries({ '': 'cuda:0', cpu: 'cuda:0', cuda: 'cuda:0', 'cuda:3': 'cuda:3' })) {
    const reports = await reportsOf(t, ['--nproc', 2, '--share-gpu', ENVIRONMENT], { WARPSTEP_DEVICE: given });
    for (const { env } of reports)
      t.like(env, { WARPSTEP_DEVICE: expected, NCCL_SOCKET_IFNAME: 'lo', NCCL_IB_DISABLE: '1' });
    t.not(reports[0].env.NCCL_HOSTID, reports[1].env.NCCL_HOSTID);
  }
});

test('everything after the script reaches it as typed', async (t) => {
  const args = ['--nproc', '5', '--help', '--', '', 'two words', '$HOME; `echo` "*"'];
  t.deepEqual(
    (await reportsOf(t, ['--nproc', 1, '--', ENVIRONMENT, ...args])).map((report) => report.args),
    [args],
  );
});

test('every line is labelled and whole, and stays on its stream', async (t) => {
  const { stdout, stderr } = await launch(t, ['--nproc', 3, fixturePath('chatter.mjs')]).assertExit(t, 0);
  const linesOf = (text) => text.match(/[^\r\n]*(\r\n|[\r\n])/g);
  t.is(linesOf(stdout).length, 600);
  for (const rank of [0, 1, 2]) {
    const label = `[rank ${rank}] `;
    const own = (text) => linesOf(text).flatMap((line) => (line.startsWith(label) ? [line.slice(label.length)] : []));
    t.deepEqual(
      own(stdout),
      Array.from({ length: 200 }, (_, line) => `${line} ${`é${rank}`.repeat(500)}\n`),
    );
    t.deepEqual(own(stderr), ['50%\r', '100%\r\n', '\n', 'no newline\n']);
  }
});

test('the ranks run on when the reader of their output goes away', async (t) => {
  const run = launch(t, ['--nproc', 2, fixturePath('chatter.mjs')]);
  run.child.stdout.destroy();
  await run.assertExit(t, 0);
  t.is(run.stderr.match(/no newline/g).length, 2);
});
