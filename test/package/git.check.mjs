import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import test from 'ava';
import { assertTrains, copyCheckout, countBuilds, installProject, run } from './project.mjs';

let project;

test.before(async () => {
  const copy = await copyCheckout();
  const identity = ['-c', 'user.name=warpstep', '-c', 'user.email=warpstep@example.invalid'];
  await run(copy, 'git', 'init');
  await run(copy, 'git', 'add', '--all');
  await run(copy, 'git', ...identity, 'commit', '--no-gpg-sign', '--no-verify', '--message', 'Snapshot');
  project = await installProject('from-git', '--ignore-scripts=false', `git+${pathToFileURL(copy)}`);
});

test('from a git URL it compiles once, and trains', async (t) => {
  t.is(countBuilds(), 1);
  await assertTrains(t, project);
});

test('`npx warpstep build` supplies a missing addon, and says that it has no CUDA', async (t) => {
  rmSync(join(project, 'node_modules', 'warpstep', 'build', 'Release'), { recursive: true });
  await t.throwsAsync(run(project, 'npx', '--no', 'warpstep', 'doctor'), { code: 1 });
  t.regex(await run(project, 'npx', '--no', 'warpstep', 'build'), /building the CPU back end alone/);
  await assertTrains(t, project);
});
