// A process that outlives a killed launcher and stops its ranks. The launcher writes "+pid" for each rank that starts
// and "-pid" for each that is gone; however the launcher ends, this input then closes.
import { createInterface } from 'node:readline';
import { stopFamily } from './families.js';

const graceMs = Number(process.argv[2]);
const leaders = new Set<number>();

createInterface({ input: process.stdin })
  .on('line', (line) => {
    const pid = Number(line);
    if (pid > 1) leaders.add(pid);
    else leaders.delete(-pid);
  })
  .on('close', () => {
    for (const leader of leaders) void stopFamily(leader, graceMs);
  });
