import { runFixture } from '../helpers/child.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { BUSY_ROUNDS } from '../helpers/work.mjs';

const run = (scenario, device, env) =>
  runFixture('runtime/exit.mjs', [scenario, device], { env: { FORCE_COLOR: '0', ...env } });

for (const [title, scenario, code, stdout] of [
  ['an idle process exits by itself', 'idle', 0, `${BUSY_ROUNDS}\n`],
  ['a process ends cleanly with work queued that nobody waits for', 'queued', 0, ''],
  ['a process with a pending read waits for it', 'pendingRead', 0, `${BUSY_ROUNDS}\n`],
  ['a process with a pending synchronize waits for it', 'pendingSynchronize', 0, 'done\n'],
  ['process.exit keeps its code with work queued and a read pending', 'exit', 7, ''],
  ['process.exit keeps its code inside a capture', 'exitInCapture', 7, ''],
  ['a late error that was handled does not fail the process', 'badLabelHandled', 0, 'ERR_INVALID_LABEL\n'],
  ['nor does one that is handled in beforeExit', 'badLabelHandledBeforeExit', 0, 'ERR_INVALID_LABEL\n'],
]) {
  deviceTest(title, async (t, device) => {
    t.deepEqual(await run(scenario, device), { code, signal: null, stdout, stderr: '' });
  });
}

deviceTest('an uncaught exception with work queued ends the process as usual', async (t, device) => {
  const { code, signal, stderr } = await run('uncaught', device);
  t.deepEqual({ code, signal }, { code: 1, signal: null });
  t.regex(stderr, /the program’s own error/);
});

for (const [title, scenario, error, status = 1, env] of [
  ['a bad label that nobody took fails the process', 'badLabel', /ERR_INVALID_LABEL: .*got 5/],
  ['so does one before a group is closed', 'badLabelThenClose', /ERR_INVALID_LABEL/],
  ['so do 300 steps whose gradients were NaN', 'diverged', /ERR_DIVERGED/],
  ['so does one before process.exit(0)', 'badLabelThenExit', /ERR_INVALID_LABEL/, 1, { STATUS: '0' }],
  [
    'a process that fails anyway shows it and keeps its code',
    'badLabelThenExit',
    /ERR_INVALID_LABEL/,
    7,
    { STATUS: '7' },
  ],
]) {
  deviceTest(title, async (t, device) => {
    const { code, stderr } = await run(scenario, device, env);
    t.is(code, status);
    t.regex(stderr, /^warpstep: [^\n]*\n$/);
    t.regex(stderr, error);
  });
}
