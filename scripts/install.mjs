// npm's install hook: compiles the addon unless a prebuilt one loads.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { cli, root, run } from './commands.mjs';

// Installing from git runs this hook twice: in a temporary checkout, whose build would be thrown away, and then in the
// package made from it. Only a checkout has lib/.
if (!existsSync(join(root, 'lib'))) run(process.execPath, [cli, 'build', '--if-needed']);
