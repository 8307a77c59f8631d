import { largeGpuTest } from '../helpers/devices.mjs';
import { assertFlatMemory } from '../helpers/long-run.mjs';

largeGpuTest('100,000 training steps leave memory flat', (t, device) => assertFlatMemory(t, device, 100_000));
