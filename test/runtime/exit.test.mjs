import { runFixture } from '../helpers/child.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { BUSY_ROUNDS } from '../helpers/work.mjs';

const run = (scenario, device) => runFixture('runtime/exit.mjs', [scenario, device], { env: { FORCE_COLOR: '0' } });

for (const [title, scenario, code, stdout] of [
  ['an idle process exits by itself', 'idle', 0, `${BUSY_ROUNDS}\n`],
  ['a process ends cleanly with work queued that nobody waits for', 'queued', 0, ''],
  ['a process with a pending read waits for it', 'pendingRead', 0, `${BUSY_ROUNDS}\n`],
  ['a process with a pending synchronize waits for it', 'pendingSynchronize', 0, 'done\n'],
  ['process.exit keeps its code with work queued and a read pending', 'exit', 7, ''],
  ['process.exit keeps its code inside a capture', 'exitInCapture', 7, ''],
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
