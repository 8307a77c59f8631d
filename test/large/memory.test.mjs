import * as ws from 'warpstep';
import { native } from '../../dist/runtime/addon.js';
import { assertThrows } from '../helpers/assertions.mjs';
import { largeGpuTest } from '../helpers/devices.mjs';
import { assertFlatMemory } from '../helpers/long-run.mjs';
import { BUSY_ROUNDS, keepBusy } from '../helpers/work.mjs';

largeGpuTest('100,000 training steps leave memory flat', (t, device) => assertFlatMemory(t, device, 100_000));

largeGpuTest('a request that fits the card but not its free memory fails, and work goes on', async (t, device) => {
  const { memoryBytes } = native.cudaInfo().gpus[Number(device.split(':')[1])];
  const result = keepBusy(device);
  const askForEverything = () => ws.empty([memoryBytes], { dtype: 'uint8', device });
  assertThrows(
    t,
    askForEverything,
    'ERR_OUT_OF_MEMORY',
    RegExp(`asked for ${memoryBytes} bytes with \\d+ bytes in use`),
  );
  t.is(await ws.add(result, keepBusy(device)).item(), 2 * BUSY_ROUNDS);
});
