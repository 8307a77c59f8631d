// `npm run prebuild`: makes prebuilds/linux-x64 with the release toolchain, and keeps it only if it is portable.
import { mkdirSync, rmSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { fail, root, run } from '../commands.mjs';
import { inspectPrebuild } from './inspect.mjs';

// Each adds about 4 MB to the tarball, and PTX would add more than 5.
const RELEASE_ARCHITECTURES = '75-real;80-real;90-real;100-real;120-real';

if (process.platform !== 'linux' || process.arch !== 'x64') fail('prebuilds are made on linux-x64');
if ((process.env.WARPSTEP_CUDA || 'ON') !== 'ON') fail('a prebuild must have the CUDA back end; unset WARPSTEP_CUDA');

const architectures = process.env.WARPSTEP_CUDA_ARCHITECTURES || RELEASE_ARCHITECTURES;
if (!/^\d+(-real)?(;\d+(-real)?)*$/.test(architectures)) {
  fail(`expected WARPSTEP_CUDA_ARCHITECTURES to be a list like "${RELEASE_ARCHITECTURES}", got "${architectures}"`);
}

const toolchain = resolve(process.env.WARPSTEP_TOOLCHAIN || join(root, '.cache', 'toolchain'));
/** @param {string} name */
const tool = (name) => join(toolchain, 'bin', name);
/** @param {string} name */
const gnuTool = (name) => tool(`x86_64-conda-linux-gnu-${name}`);
// Away from build/, where an addon would hide the prebuild and replace a developer's own.
const workshop = join(root, '.cache', 'prebuild');
const prebuilds = join(root, 'prebuilds');
const addon = join(prebuilds, 'linux-x64', 'warpstep.glibc.node');

run(join(import.meta.dirname, 'toolchain.sh'), [toolchain]);
run(process.execPath, [join(root, 'scripts', 'setup.mjs')], { PREBUILDS_ONLY: '1' });
rmSync(prebuilds, { recursive: true, force: true });
mkdirSync(workshop, { recursive: true });

run(
  process.execPath,
  [
    join(root, 'node_modules', 'prebuildify', 'bin.js'),
    ...['--napi', '--strip', '--tag-libc', '--name', 'warpstep', '--strip-bin', gnuTool('strip')],
    ...['--cwd', workshop, '--out', root, '--node-gyp', join(import.meta.dirname, 'node-gyp.sh')],
  ],
  {
    WARPSTEP_CUDA: 'ON',
    WARPSTEP_CUDA_ARCHITECTURES: architectures,
    WARPSTEP_SANITIZE: 'OFF',
    CUDA_HOME: toolchain,
    CXX: gnuTool('g++'),
    CUDAHOSTCXX: gnuTool('g++'),
    LDFLAGS: `-static-libstdc++ -static-libgcc "-Wl,--version-script=${join(import.meta.dirname, 'exports.map')}"`,
  },
);
// conda-forge's compiler points everything that it links at its own folder.
run(tool('patchelf'), ['--remove-rpath', addon]);

const checks = inspectPrebuild(addon, architectures, { readelf: gnuTool('readelf'), cuobjdump: tool('cuobjdump') });
for (const { ok, text } of checks) console.log(`${ok ? 'ok    ' : 'failed'}  ${text}`);
if (!checks.every(({ ok }) => ok)) {
  rmSync(prebuilds, { recursive: true });
  fail('the prebuild is not fit to ship, and was removed');
}
console.log(`made ${addon}`);
if (architectures !== RELEASE_ARCHITECTURES) console.log(`This is a trial: a release has ${RELEASE_ARCHITECTURES}.`);
