import { rankChecks } from '../helpers/ranks.mjs';

await rankChecks('state-dicts');
