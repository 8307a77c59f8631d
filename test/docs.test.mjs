// Runs the code in the manual. A comment after console.log says what that line must print.
import { execFile } from 'node:child_process';
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { promisify } from 'node:util';
import { deviceTest } from './helpers/devices.mjs';
import { temporaryFolder } from './helpers/files.mjs';
import test from './helpers/test.mjs';

const ROOT = new URL('../', import.meta.url);
const PAGES = [
  'README.md',
  ...readdirSync(new URL('docs', ROOT))
    .filter((name) => name.endsWith('.md'))
    .map((name) => `docs/${name}`),
];
/** Every block may use these, whether or not it shows the import. */
const MODULES = { ws: 'dist/index.js', nn: 'dist/nn/index.js' };
const IMPORTS = /^import \* as (ws from 'warpstep'|nn from 'warpstep\/nn');$/gm;

const textOf = (page) => readFileSync(new URL(page, ROOT), 'utf8');
const captures = (text, pattern) => Array.from(text.matchAll(pattern), ([, captured]) => captured);

for (const page of PAGES) {
  const blocks = captures(textOf(page), /^```js\n(.*?)^```/gms);
  if (blocks.length === 0) continue;
  deviceTest(`the code in ${page} prints what it says`, async (t, device) => {
    const script = [
      ...Object.entries(MODULES).map(
        ([name, path]) => `import * as ${name} from ${JSON.stringify(new URL(path, ROOT))};`,
      ),
      ...blocks.map((block) => `{${block.replace(IMPORTS, '')}}`),
    ].join('\n');
    const options = { cwd: temporaryFolder(t), env: { ...process.env, WARPSTEP_DEVICE: device } };
    const { stdout } = await promisify(execFile)(process.execPath, ['--input-type=module', '--eval', script], options);
    t.deepEqual(stdout.trimEnd().split('\n'), captures(script, /console\.log\(.*; \/\/ (.*)/g));
  });
}

test('links lead to files and headings that exist', (t) => {
  for (const page of PAGES) {
    for (const link of captures(textOf(page), /\]\((?!https:)([^)]+)\)/g)) {
      const target = new URL(link, new URL(page, ROOT));
      t.true(existsSync(target), `${page}: ${link}`);
      if (!target.hash) continue;
      const anchors = captures(textOf(target), /^#+ (.*)/gm).map(
        (title) => `#${title.toLowerCase().replaceAll(' ', '-')}`,
      );
      t.true(anchors.includes(target.hash), `${page}: ${link}`);
    }
  }
});
