// Where the loader looks for NVIDIA's libraries.
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join, normalize } from 'node:path';
import { temporaryFolder } from '../helpers/files.mjs';
import { buildProbe, compilerTest, fakeLibrary, hasCompiler } from '../helpers/libraries.mjs';
import test from '../helpers/test.mjs';

const NAME = 'libfake.so.9';
const WHEELS = 'lib/python3.12/site-packages/nvidia';

const workshop = mkdtempSync(join(tmpdir(), 'warpstep-probe-'));
test.after.always(() => rmSync(workshop, { recursive: true }));
const probe = hasCompiler && buildProbe(workshop);

compilerTest('each place is searched, in the documented order', (t) => {
  // Its name would be a pattern, if it were taken for one.
  const root = join(temporaryFolder(t), 'a [b]{c,d}*');
  const places = [
    ['LD_LIBRARY_PATH', 'system', 'system'],
    ['CONDA_PREFIX', 'conda', 'conda/lib'],
    ['CUDA_HOME', 'cuda', 'cuda/lib64'],
    ['CUDA_PATH', 'toolkit', 'toolkit/lib'],
    ['PYTHONPATH', 'target', 'target/nvidia/cudnn/lib'],
    ['VIRTUAL_ENV', 'venv', `venv/${WHEELS}/cu13/lib`],
    ['CONDA_PREFIX', 'conda', `conda/${WHEELS}/cublas/lib`],
    ['HOME', 'home', `home/.local/${WHEELS}/nccl/lib`],
    ['PATH', 'python/bin', 'python/lib64/python3.9/dist-packages/nvidia/cuda_nvrtc/lib'],
    ['HOME', 'home', `home/.pyenv/versions/3.12.1/${WHEELS}/cudnn/lib`],
    ['HOME', 'home', 'home/.cache/warpstep/libraries/cuda12-a/lib'],
    ['HOME', 'home', 'home/.cache/warpstep/libraries/cuda12-b/nvidia/cudnn/lib'],
  ];
  const env = Object.fromEntries(places.map(([variable, value]) => [variable, join(root, value)]));
  const copies = places.map(([, , folder]) => fakeLibrary(join(root, folder, NAME)));
  mkdirSync(env.PATH);
  writeFileSync(join(env.PATH, 'python3'), '', { mode: 0o755 });
  for (const copy of copies) {
    t.is(normalize(probe(['find', NAME], env)), copy);
    rmSync(copy);
  }
  t.regex(probe(['find', NAME], env), /^ERR_DEVICE_UNAVAILABLE: .*Install it, or set CHOSEN.*\n +libfake\.so\.9: /);
});

compilerTest('the first of several names wins, and a broken copy is passed over', (t) => {
  const root = temporaryFolder(t);
  const env = { CONDA_PREFIX: join(root, 'conda'), CUDA_HOME: join(root, 'cuda') };
  const [older, newer] = ['libfake.so.12', 'libfake.so.13'].map((name) => fakeLibrary(join(root, 'cuda/lib', name)));
  writeFileSync(fakeLibrary(join(root, 'conda/lib/libfake.so.13')), 'a download that was cut short');
  t.is(probe(['find', 'libfake.so.13', 'libfake.so.12'], env), newer);
  t.is(probe(['find', 'libfake.so.12'], env), older);
});

compilerTest('a chosen path is the only one tried', (t) => {
  const root = temporaryFolder(t);
  const [, chosen] = ['lib', 'chosen'].map((folder) => fakeLibrary(join(root, folder, NAME)));
  t.is(probe(['find', NAME], { CONDA_PREFIX: root, CHOSEN: chosen }), chosen);
  t.regex(probe(['find', NAME], { CONDA_PREFIX: root, CHOSEN: `${chosen}.1` }), /^ERR_DEVICE_UNAVAILABLE.*so\.9\.1/s);
});

compilerTest('nothing is loaded from the working folder', (t) => {
  const root = temporaryFolder(t);
  for (const folder of ['lib', 'nvidia/cudnn/lib']) fakeLibrary(join(root, folder, NAME));
  t.regex(probe(['find', NAME], { CONDA_PREFIX: '.', CUDA_HOME: '', PYTHONPATH: ':.' }, root), /^ERR_DEVICE/);
});

compilerTest('what is preloaded is then found by name, and a copy beside the library comes first', (t) => {
  const root = temporaryFolder(t);
  const env = { VIRTUAL_ENV: root };
  const folder = dirname(fakeLibrary(join(root, WHEELS, 'cudnn/lib', NAME)));
  t.is(probe(['preload', NAME, 'libother.so.1'], env), 'not found');
  for (const where of [join(root, WHEELS, 'cu13/lib'), folder]) {
    const companion = fakeLibrary(join(where, 'libother.so.1'));
    t.is(probe(['preload', NAME, 'libother.so.1'], env), companion);
  }
  const part = fakeLibrary(join(folder, 'libfake_graph.so.9'));
  t.is(probe(['parts', NAME, 'libfake_*.so.9', 'libfake_graph.so.9'], env), part);
  t.is(probe(['parts', NAME, 'libfake_*.so.9', 'libother.so.1'], env), 'not found');
});

compilerTest('an NCCL before 2.26 is refused, or passed over for a newer one', (t) => {
  const root = temporaryFolder(t);
  const old = fakeLibrary(join(root, 'system/libnccl.so.2'), 22501);
  fakeLibrary(join(root, 'conda/lib/libnccl.so.2'), 22600);
  t.regex(probe(['nccl'], { WARPSTEP_NCCL: old }), /^ERR_DEVICE_UNAVAILABLE.*2\.26 or newer.*2\.25, which is too old/s);
  t.is(probe(['nccl'], { LD_LIBRARY_PATH: dirname(old), CONDA_PREFIX: join(root, 'conda') }), '22600');
});
