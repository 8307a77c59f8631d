import { cpuTest } from '../helpers/devices.mjs';
import { assertFlatMemory } from '../helpers/long-run.mjs';

cpuTest('20,000 steps of a synchronous loop leave memory flat', (t, device) => assertFlatMemory(t, device, 20_000));
