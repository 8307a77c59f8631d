// Tiny shared libraries that stand in for NVIDIA's, and the addon's loader as a program of its own.
import { execFileSync, spawnSync } from 'node:child_process';
import { mkdirSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import test from './test.mjs';

const pathOf = (relative) => fileURLToPath(new URL(relative, import.meta.url));
// A sanitizer's runtime, preloaded for Node, is not meant for the compiler.
const COMPILING = { env: { ...process.env, LD_PRELOAD: '' } };

export const hasCompiler = spawnSync('c++', ['--version'], COMPILING).status === 0;
export const compilerTest = hasCompiler ? test : test.skip;

/** Writes a library whose soname is its file's name, and returns its path. */
export function fakeLibrary(path, ncclVersion = 22809) {
  mkdirSync(dirname(path), { recursive: true });
  const flags = ['-shared', '-fPIC', '-nostdlib', `-Wl,-soname,${basename(path)}`, `-DVERSION=${ncclVersion}`];
  execFileSync('c++', [...flags, '-x', 'c', pathOf('../fixtures/libraries/fake.c'), '-o', path], COMPILING);
  return path;
}

/** Returns a function that runs test/fixtures/libraries/probe.cpp with the given variables and no others. */
export function buildProbe(folder) {
  const [source, program] = [pathOf('../fixtures/libraries/probe.cpp'), join(folder, 'probe')];
  execFileSync('c++', ['-std=c++17', '-I', pathOf('../../native'), source, '-o', program, '-ldl'], COMPILING);
  return (args, env, cwd) => execFileSync(program, args, { env, cwd, encoding: 'utf8' });
}
