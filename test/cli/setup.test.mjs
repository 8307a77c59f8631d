// No test here reaches a network: pip gets wheels that the test makes, and a script stands in for micromamba.
import { execFileSync, spawnSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { temporaryFolder } from '../helpers/files.mjs';
import { buildProbe, fakeLibrary, hasCompiler } from '../helpers/libraries.mjs';
import { LAUNCHER, Program } from '../helpers/ranks-launcher.mjs';
import { pretending, warpstep } from './command.mjs';
import test from '../helpers/test.mjs';

const FILES = 'libcublasLt.so.13 libcudnn.so.9 libnvrtc.so.13 libnccl.so.2';

/** A user with an empty cache, whose only package manager is the stand-in. */
class User {
  constructor(t, machine, env) {
    this.home = join(temporaryFolder(t), 'a $b; c');
    this.cache = join(this.home, 'warpstep/libraries');
    const bin = join(this.home, 'bin');
    mkdirSync(bin, { recursive: true });
    symlinkSync(fileURLToPath(new URL('../fixtures/cli/micromamba.sh', import.meta.url)), join(bin, 'micromamba'));
    const unchosen = { WARPSTEP_CUBLAS: '', WARPSTEP_CUDNN: '', WARPSTEP_NVRTC: '', WARPSTEP_NCCL: '' };
    this.options = pretending(
      { cuda: { driverVersion: 13000 }, ...machine },
      { XDG_CACHE_HOME: this.home, PATH: bin, FILES, ...unchosen, ...env },
    );
  }

  setup(...args) {
    return warpstep(['setup', ...args], this.options);
  }

  get installs() {
    return existsSync(this.cache) ? readdirSync(this.cache) : [];
  }
}

test('it fetches what is missing from conda-forge, for the driver, once', async (t) => {
  const user = new User(t, { cuda: { driverVersion: 12040 }, blas: 120405, cudnn: 91000, nvrtc: 12040 });
  const { code, stdout } = await user.setup();
  t.is(code, 0);
  t.true(stdout.startsWith(`Fetching NCCL for CUDA 12 with micromamba, about 220 MB, into ${user.cache}.`));
  t.regex(stdout, /--override-channels --channel conda-forge nccl>=2\.26,<3 cuda-version>=12,<12\.5\n/);
  t.regex(stdout, /Installed NCCL 2\.29\.3\.\n/);
  t.regex(user.installs.join(), /^cuda12-micromamba-\w+$/);
  t.like(await user.setup(), {
    code: 0,
    stdout: 'Nothing is missing: cuBLAS 12.4.5, cuDNN 9.10.0, NVRTC 12.4, NCCL 2.29.3.\n',
  });
  t.like(await user.setup('--quiet'), { code: 0, stdout: '' });
});

test("beside an older C++ runtime it takes conda-forge's NCCL 2.26, in a folder of its own", async (t) => {
  const runtime = join(temporaryFolder(t), 'libstdc++.so.6');
  for (const [newest, lists] of [
    ['CXXABI_1.3.13', ['cuda-nvrtc cuda-version>=13,<13.1', 'nccl=2.26 cuda-version=12']],
    ['CXXABI_1.3.15', ['cuda-nvrtc nccl>=2.26,<3 cuda-version>=13,<13.1']],
  ]) {
    writeFileSync(runtime, `\0${newest}\0`);
    const user = new User(t, { runtime });
    t.deepEqual((await user.setup('NVRTC', 'NCCL')).stdout.match(/(?<=conda-forge ).*/g), lists);
    t.is(user.installs.length, lists.length);
  }
});

test('when one library does not load, the others are kept', async (t) => {
  const user = new User(t, {}, { FILES: 'libnvrtc.so.13' });
  const { code, stdout, stderr } = await user.setup('NVRTC', 'NCCL');
  t.is(code, 1);
  t.regex(stdout, /Installed NVRTC 13\.0\./);
  t.regex(stderr, /micromamba's NCCL would not load; .*--with/);
  t.is(user.installs.length, 1);
});

test('a dry run says what a named library brings with it, and fetches nothing', async (t) => {
  const user = new User(t, { blas: 120405 });
  t.regex((await user.setup('cudnn', '--dry-run')).stdout, /^Would fetch cuBLAS, cuDNN, NVRTC for CUDA 13 .* 800 MB/);
  t.deepEqual(user.installs, []);
});

test('without a driver it fetches only for a CUDA that is named', async (t) => {
  const user = new User(t, { cuda: { driverVersion: 0 } });
  t.regex((await user.setup()).stdout, /no NVIDIA driver.*--cuda/);
  t.deepEqual(user.installs, []);
  t.regex((await user.setup('--cuda', '12.8')).stdout, /cuda-version>=12,<12\.9\n/);
});

for (const [title, machine, env, args, message] of [
  [
    'with no package manager',
    {},
    { PATH: '/nowhere' },
    [],
    /none of micromamba, mamba, conda, pip .*Install micromamba/,
  ],
  ['when the chosen manager is absent', {}, {}, ['--with', 'conda'], /conda was not found/],
  ['when the manager fails', {}, { ENDING: 'fail' }, [], /micromamba failed, and nothing was installed/],
  ['when what came does not load', {}, { FILES: 'other' }, [], /cuBLAS, cuDNN, NVRTC, NCCL would not load/],
  ['when a variable names a bad file', {}, { WARPSTEP_NCCL: '/nowhere' }, [], /WARPSTEP_NCCL.*unset it/],
  ['with a driver for CUDA 11', { cuda: { driverVersion: 11080 } }, {}, [], /supports CUDA 11\.8.*newer/],
  ['for a CUDA past the driver', { cuda: { driverVersion: 12040 } }, {}, ['--cuda', '13'], /supports CUDA 12\.4/],
  ['for a CUDA that is no version', {}, {}, ['--cuda', '12 --yes'], /expected --cuda/],
  ['for an unknown library', {}, {}, ['cuFFT'], /one of cuBLAS, cuDNN, NVRTC, NCCL, got 'cuFFT'/],
  ['in a build without CUDA', { cuda: { driverVersion: 13000, runtimeVersion: 0 } }, {}, [], /warpstep build/],
]) {
  test(`${title}, it says so and leaves nothing`, async (t) => {
    const user = new User(t, machine, env);
    const { code, stderr } = await user.setup(...args);
    t.is(code, 1);
    t.regex(stderr, message);
    t.deepEqual(user.installs, []);
  });
}

async function startHanging(t, { options: { nodeOptions, env } }) {
  const program = new Program(t, [process.execPath, ...nodeOptions, LAUNCHER[1], 'setup'], { ...env, ENDING: 'hang' });
  await program.printed(/waiting/g);
  return program;
}

test('an interrupted setup leaves nothing', async (t) => {
  const user = new User(t);
  const program = await startHanging(t, user);
  program.child.kill('SIGINT');
  t.regex((await program.assertExit(t, 1)).stderr, /interrupted/);
  t.deepEqual(user.installs, []);
});

test('what a killed setup leaves is hidden, and the next one removes it', async (t) => {
  const user = new User(t);
  const program = await startHanging(t, user);
  process.kill(-program.child.pid, 'SIGKILL');
  await program.exited();
  t.regex(user.installs.join(), /^\.[^,]*\.partial$/);
  t.regex((await user.setup()).stdout, /Installed cuBLAS .*, cuDNN .*, NVRTC .*, NCCL /);
  t.regex(user.installs.join(), /^cuda13-micromamba-\w+$/);
});

/** A wheel with NVIDIA's layout. `files` are paths under nvidia/. */
function makeWheel(t, folder, name, version, files) {
  const [contents, stem] = [temporaryFolder(t), `${name.replaceAll('-', '_')}-${version}`];
  for (const file of files) fakeLibrary(join(contents, 'nvidia', file));
  const info = join(contents, `${stem}.dist-info`);
  mkdirSync(info);
  writeFileSync(join(info, 'METADATA'), `Metadata-Version: 2.1\nName: ${name}\nVersion: ${version}\n`);
  writeFileSync(join(info, 'WHEEL'), 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n');
  writeFileSync(join(info, 'RECORD'), '');
  const wheel = join(folder, `${stem}-py3-none-any.whl`);
  execFileSync('python3', ['-m', 'zipfile', '-c', wheel, 'nvidia', `${stem}.dist-info`], { cwd: contents });
}

const hasPip = spawnSync('python3', ['-m', 'pip', '--version']).status === 0;

(hasPip && hasCompiler ? test : test.skip)(
  'pip installs wheels of the right versions where the loader looks',
  async (t) => {
    const wheels = temporaryFolder(t);
    // The machine may have the real libraries, so each wheel has a file that only it could have brought.
    makeWheel(t, wheels, 'nvidia-cublas', '13.1.0', ['cu13/lib/libcublasLt.so.13', 'cu13/lib/libblas-13.so']);
    makeWheel(t, wheels, 'nvidia-cublas', '14.0.0', ['cu14/lib/libblas-14.so']);
    makeWheel(t, wheels, 'nvidia-cuda-nvrtc', '13.0.88', ['cu13/lib/libnvrtc.so.13', 'cu13/lib/libcompiler.so']);
    makeWheel(t, wheels, 'nvidia-cudnn-cu13', '9.20.0', ['cudnn/lib/libcudnn.so.9', 'cudnn/lib/libnetworks.so']);
    makeWheel(t, wheels, 'nvidia-nccl-cu13', '2.28.9', ['nccl/lib/libnccl.so.2']);
    const user = new User(t, {}, { PATH: process.env.PATH, PIP_NO_INDEX: '1', PIP_FIND_LINKS: wheels });
    const { code, stdout, stderr } = await user.setup('--with', 'pip');
    t.is(code, 0, stdout + stderr);
    t.regex(user.installs.join(), /^cuda13-pip-\w+$/);

    const probe = buildProbe(temporaryFolder(t));
    // A driver for CUDA 12 would rightly keep the loader out of that folder.
    const noDriver = fakeLibrary(join(temporaryFolder(t), 'libcuda.so.1'));
    const find = (name) => probe(['find', name], { XDG_CACHE_HOME: user.home, LD_PRELOAD: noDriver });
    for (const name of ['libblas-13.so', 'libcompiler.so', 'libnetworks.so'])
      t.true(find(name).startsWith(user.cache), name);
    t.regex(find('libblas-14.so'), /^ERR_DEVICE_UNAVAILABLE/);
  },
);
