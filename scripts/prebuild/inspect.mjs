// Checks that a prebuilt addon asks no more of a machine than docs/install.md says.
import { execFileSync, spawnSync } from 'node:child_process';
import { cli, root } from '../commands.mjs';

const NEWEST_GLIBC_MINOR = 28;
const GLIBC_LIBRARY = /^(libc|libm|libdl|librt|libpthread|ld-linux-x86-64)\.so\.\d$/;
const MAX_TARBALL_BYTES = 25e6;

/** @typedef {{ ok: boolean, text: string }} Check */

/** @type {import('node:child_process').SpawnSyncOptionsWithStringEncoding} */
const OPTIONS = { cwd: root, env: { ...process.env, LC_ALL: 'C', PREBUILDS_ONLY: '1' }, encoding: 'utf8' };

/** @type {(program: string, ...args: string[]) => string} */
const outputOf = (program, ...args) => execFileSync(program, args, OPTIONS);

/**
 * The distinct values of a pattern's first group.
 * @param {string} text
 * @param {RegExp} pattern
 */
const captured = (text, pattern) => [...new Set(Array.from(text.matchAll(pattern), (match) => match[1]))];

/**
 * @param {string} elf what readelf says of the dynamic section and the symbol versions
 * @returns {Check[]}
 */
export function checkLinking(elf) {
  const libraries = captured(elf, /\(NEEDED\).*\[(.+)\]/g);
  const searchPaths = captured(elf, /\((?:RPATH|RUNPATH)\).*\[(.*)\]/g);
  const tooNew = captured(elf, /Name: (\S+) +Flags/g).filter(
    (version) => !(Number(/^GLIBC_2\.(\d+)/.exec(version)?.[1]) <= NEWEST_GLIBC_MINOR),
  );
  return [
    {
      ok: libraries.length > 0 && libraries.every((name) => GLIBC_LIBRARY.test(name)),
      text: `links to glibc alone: ${libraries.join(', ')}`,
    },
    { ok: tooNew.length === 0, text: `symbol versions past glibc 2.${NEWEST_GLIBC_MINOR}: ${tooNew.join() || 'none'}` },
    { ok: searchPaths.length === 0, text: `rpath: ${searchPaths.join() || 'none'}` },
  ];
}

/**
 * @param {string} listing what cuobjdump lists
 * @param {string} architectures as given to CMake, where one without "-real" also has PTX
 * @returns {Check}
 */
export function checkGpuCode(listing, architectures) {
  const found = captured(listing, /\b(sm_\d+\.(?:cubin|ptx))/g);
  const wanted = architectures.split(';').flatMap((entry) => {
    const name = `sm_${parseInt(entry)}`;
    return entry.endsWith('-real') ? [`${name}.cubin`] : [`${name}.cubin`, `${name}.ptx`];
  });
  return { ok: wanted.every((name) => found.includes(name)), text: `GPU code: ${found.join(', ') || 'none'}` };
}

/**
 * @param {string} addon
 * @returns {Check}
 */
function checkLoading(addon) {
  const { stdout } = spawnSync(process.execPath, [cli, 'doctor', '--json'], OPTIONS);
  const { ok, summary, findings } = JSON.parse(stdout);
  const { detail } = findings[0];
  return { ok: ok && detail.startsWith(addon) && detail.includes('CUDA 12.'), text: `loads: ${detail}. ${summary}` };
}

/** @returns {Check} */
function checkTarball() {
  const [{ size }] = Object.values(JSON.parse(outputOf('npm', 'pack', '--dry-run', '--json', '--ignore-scripts')));
  return { ok: size < MAX_TARBALL_BYTES, text: `tarball: ${(size / 1e6).toFixed(1)} MB of ${MAX_TARBALL_BYTES / 1e6}` };
}

/**
 * @param {string} addon
 * @param {string} architectures
 * @param {{ readelf: string, cuobjdump: string }} tools
 */
export function inspectPrebuild(addon, architectures, { readelf, cuobjdump }) {
  return [
    ...checkLinking(outputOf(readelf, '--wide', '--dynamic', '--version-info', addon)),
    checkGpuCode(outputOf(cuobjdump, '--list-elf', '--list-ptx', addon), architectures),
    checkLoading(addon),
    checkTarball(),
  ];
}
