import { readFileSync } from 'node:fs';
import { warpstep, WITHOUT_ADDON } from './command.mjs';
import test from '../helpers/test.mjs';

test('--version prints the version', async (t) => {
  const { version } = JSON.parse(readFileSync(new URL('../../package.json', import.meta.url), 'utf8'));
  t.like(await warpstep(['--version']), { code: 0, stdout: `${version}\n` });
});

for (const command of [[], ['doctor'], ['setup'], ['build']]) {
  test(`${['warpstep', ...command].join(' ')} --help works without the addon`, async (t) => {
    const { code, stdout } = await warpstep([...command, '--help'], { env: WITHOUT_ADDON });
    t.is(code, 0);
    t.true(stdout.startsWith(`Usage: warpstep ${command.join('')}`));
  });
}

for (const [args, message] of [
  [[], /^Usage/],
  [['doctr'], /unknown command "doctr"/],
  [['doctor', '--jsn'], /Unknown option '--jsn'/],
  [['build', 'now'], /Unexpected argument 'now'/],
]) {
  test(`${['warpstep', ...args].join(' ')} is refused`, async (t) => {
    const { code, stdout, stderr } = await warpstep(args);
    t.deepEqual({ code, stdout }, { code: 2, stdout: '' });
    t.regex(stderr, message);
  });
}

test('build --if-needed looks for no compiler when an addon loads', async (t) => {
  t.like(await warpstep(['build', '--if-needed'], { env: { PATH: '' } }), { code: 0, stdout: '', stderr: '' });
});

test('build says what it takes when the tools are missing', async (t) => {
  const { code, stderr } = await warpstep(['build', '--if-needed'], { env: { ...WITHOUT_ADDON, PATH: '/nowhere' } });
  t.is(code, 1);
  t.regex(stderr, /the build failed.*CMake 3\.20, a C\+\+17 compiler/);
});
