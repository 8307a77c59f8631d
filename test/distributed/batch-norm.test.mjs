import { rankChecks } from '../helpers/ranks.mjs';

await rankChecks('batch-norm');
