// How `warpstep run` passes signals on, and how it ends its ranks and their children.
import { setTimeout as sleep } from 'node:timers/promises';
import { temporaryFolder } from '../helpers/files.mjs';
import { isRunning, launch, until } from '../helpers/ranks-launcher.mjs';
import { fixturePath } from '../helpers/ranks-process.mjs';
import test from '../helpers/test.mjs';

/** Starts a rank for each role of the puppet, and waits until all listen for signals. */
async function stage(t, roles, options = [], env = {}) {
  const run = launch(t, ['--nproc', roles.length, ...options, fixturePath('puppet.mjs'), ...roles], env);
  const lines = await run.printed(/\[rank (\d+)\] pids (\d+) (\d+)/g, roles.length);
  const families = lines.sort((a, b) => a[1] - b[1]).map((line) => line.slice(2).map(Number));
  return Object.assign(run, {
    pidOf: (rank) => families[rank][0],
    childOf: (rank) => families[rank][1],
    cue: () => run.child.kill('SIGUSR2'),
    saidBy: (rank) =>
      [...run.stdout.matchAll(new RegExp(`^\\[rank ${rank}\\] (got .*|saved)$`, 'gm'))].map((line) => line[1]),
    assertNobodyLeft: async () => t.true(await until(() => !families.flat().some(isRunning)), 'a process is left'),
  });
}

for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT']) {
  test(`${signal} reaches each rank once`, async (t) => {
    const run = await stage(t, ['saves', 'saves']);
    run.child.kill(signal);
    await run.assertExit(t, 0);
    for (const rank of [0, 1]) t.deepEqual(run.saidBy(rank), [`got ${signal}`, 'saved']);
    await run.assertNobodyLeft();
  });
}

test('Ctrl-C reaches each rank once, even when npx repeats it', async (t) => {
  const run = await stage(t, ['saves', 'saves']);
  // A terminal signals the whole foreground process group, and npx then passes its own signal on.
  process.kill(-run.child.pid, 'SIGINT');
  await sleep(20);
  run.child.kill('SIGINT');
  await run.assertExit(t, 0);
  for (const rank of [0, 1]) t.deepEqual(run.saidBy(rank), ['got SIGINT', 'saved']);
});

test('a later Ctrl-C is passed on too, and ranks that ignore both are killed', async (t) => {
  const run = await stage(t, ['stubborn'], ['--grace-ms', 2500]);
  run.child.kill('SIGINT');
  await run.printed(/got SIGINT/g);
  await sleep(600);
  run.child.kill('SIGINT');
  await run.assertExit(t, 128 + 9);
  t.deepEqual(run.saidBy(0), ['got SIGINT', 'got SIGINT']);
  await run.assertNobodyLeft();
});

test("after Ctrl-C, a rank that quits does not cut short another's saving", async (t) => {
  const run = await stage(t, ['saves', 'quits']);
  run.child.kill('SIGINT');
  await run.assertExit(t, 130);
  t.deepEqual(run.saidBy(0), ['got SIGINT', 'saved']);
});

for (const [role, code, message] of [
  ['fails', 3, /rank 1 exited with code 3/],
  ['crashes', 128 + 9, /rank 1 was ended by SIGKILL/],
]) {
  test(`when a rank ${role}, the others get SIGTERM and time to save`, async (t) => {
    const run = await stage(t, ['saves', role, 'quits']);
    run.cue();
    await run.assertExit(t, code);
    t.regex(run.stderr, message);
    t.deepEqual(run.saidBy(0), ['got SIGTERM', 'saved']);
    await run.assertNobodyLeft();
  });
}

test('a rank that is saving after another failed is not cut short', async (t) => {
  const run = await stage(t, ['rescues', 'fails'], [], { FOLDER: temporaryFolder(t) });
  run.cue();
  await run.assertExit(t, 3);
  t.deepEqual(run.saidBy(0), ['saved']);
});

test('ranks that ignore SIGTERM are killed after the grace period, with their children', async (t) => {
  const run = await stage(t, ['stubborn', 'fails'], ['--grace-ms', 300]);
  run.cue();
  await run.assertExit(t, 3);
  t.regex(run.stderr, /rank 0 did not stop within 300 ms/);
  await run.assertNobodyLeft();
});

test('a suspended rank is woken to save', async (t) => {
  const run = await stage(t, ['saves', 'fails']);
  process.kill(run.pidOf(0), 'SIGSTOP');
  run.cue();
  await run.assertExit(t, 3);
  t.deepEqual(run.saidBy(0), ['got SIGTERM', 'saved']);
});

test('a rank that succeeds stops nothing but what it left running', async (t) => {
  const run = await stage(t, ['succeeds', 'saves']);
  run.cue();
  t.true(await until(() => !isRunning(run.pidOf(0))));
  await sleep(200);
  run.child.kill('SIGINT');
  await run.assertExit(t, 0);
  t.deepEqual(run.saidBy(1), ['got SIGINT', 'saved']);
  await run.assertNobodyLeft();
});

test('a daemon that holds the output open does not hold the launcher', async (t) => {
  const run = await stage(t, ['daemonizes']);
  t.teardown(() => process.kill(run.childOf(0), 'SIGKILL'));
  run.cue();
  await run.assertExit(t, 0);
  t.true(isRunning(run.childOf(0)));
});

test('a killed launcher leaves no rank or grandchild behind', async (t) => {
  const run = await stage(t, ['saves', 'stubborn'], ['--grace-ms', 1000]);
  process.kill(-run.child.pid, 'SIGKILL');
  await run.assertExit(t, 'SIGKILL');
  await run.assertNobodyLeft();
});
