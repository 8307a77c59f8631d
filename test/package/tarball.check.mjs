import { cpSync, existsSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import test from 'ava';
import ts from 'typescript';
import { assertTrains, copyCheckout, countBuilds, installProject, root, run } from './project.mjs';

let tarball, files, project;

test.before(async () => {
  const copy = await copyCheckout();
  symlinkSync(join(root, 'node_modules'), join(copy, 'node_modules'));
  // The release's prebuild if one was made; otherwise the checkout's own addon takes its place.
  const prebuild = join('prebuilds', `linux-${process.arch}`, 'warpstep.glibc.node');
  const addon = existsSync(join(root, prebuild)) ? prebuild : join('build', 'Release', 'warpstep.node');
  cpSync(join(root, addon), join(copy, prebuild));

  const [packed] = Object.values(JSON.parse(await run(copy, 'npm', 'pack', '--json')));
  tarball = join(copy, packed.filename);
  files = packed.files.map(({ path }) => path);
  project = await installProject('scripts-blocked', '--ignore-scripts', tarball);
});

test('the tarball has one addon, and no data set, tests or TypeScript sources', (t) => {
  t.is(files.filter((path) => path.endsWith('.node')).length, 1);
  t.deepEqual(
    files.filter((path) => /^(lib|test|bench|build)\/|ubyte|tsbuildinfo/.test(path)),
    [],
  );
});

test('with install scripts blocked, it trains on its prebuild', async (t) => {
  await assertTrains(t, project);
  t.regex(await run(project, 'npx', '--no', 'warpstep', 'doctor'), /node_modules\/warpstep\/prebuilds\//);
});

test('with install scripts allowed, it compiles nothing', async (t) => {
  await assertTrains(t, await installProject('scripts-allowed', '--ignore-scripts=false', tarball));
  t.is(countBuilds(), 0);
});

test('a strict consumer compiles without @types/node, and async callbacks are refused', async (t) => {
  const tsc = join(root, 'node_modules', 'typescript', 'bin', 'tsc');
  t.is(await run(project, process.execPath, tsc).catch((error) => error.stdout || error.message), '');
});

test('every exported function and class has a doc comment', (t) => {
  const entries = ['index.d.ts', 'nn/index.d.ts'].map((name) =>
    join(project, 'node_modules', 'warpstep', 'dist', name),
  );
  const program = ts.createProgram(entries, { module: ts.ModuleKind.Node16, types: [] });
  const checker = program.getTypeChecker();
  const values = entries
    .flatMap((entry) => checker.getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(entry))))
    .map((symbol) => (symbol.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol))
    .filter(({ flags }) => flags & ts.SymbolFlags.Value);
  t.true(values.some(({ name }) => name === 'FusedAdam'));
  t.deepEqual(
    values.filter((symbol) => symbol.getDocumentationComment(checker).length === 0).map(({ name }) => name),
    [],
  );
});

test('where no prebuild fits, the load error names the command to run', async (t) => {
  rmSync(join(project, 'node_modules', 'warpstep', 'prebuilds'), { recursive: true });
  const { stderr } = await t.throwsAsync(run(project, process.execPath, 'train.mjs'));
  t.regex(stderr, /npx warpstep build/);
});
