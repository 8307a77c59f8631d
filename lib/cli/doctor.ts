// `warpstep doctor`: says what works on this machine, and how to get what does not.
import { parseArgs } from 'node:util';
import { messageOf } from '../runtime/errors.js';
import type { Finding } from './doctor/finding.js';
import { manifest } from './package.js';

const USAGE = `Usage: warpstep doctor [--json]

Checks the addon, the driver, the GPUs and NVIDIA's libraries, and runs a training step on each device.
It exits with 0 if warpstep works here, be it on the CPU alone, and with 1 if not.`;

interface Examination {
  devices: string[];
  findings: Finding[];
}

interface Report extends Examination {
  ok: boolean;
  summary: string;
  version: string;
  node: string;
  platform: string;
}

async function examine(): Promise<Examination> {
  try {
    await import('../runtime/addon.js');
  } catch (error) {
    const detail = messageOf(error instanceof Error ? (error.cause ?? error) : error).trim();
    const remedy = 'Run `npx warpstep build` to compile one for this machine.';
    return { devices: [], findings: [{ name: 'addon', status: 'failed', detail, remedy }] };
  }
  return (await import('./doctor/machine.js')).examineMachine();
}

function summarize({ devices, findings }: Examination): Pick<Report, 'ok' | 'summary'> {
  const failed = findings.filter(({ status }) => status === 'failed').map(({ name }) => name);
  if (failed.length > 0) return { ok: false, summary: `warpstep is not ready. Failed: ${failed.join(', ')}.` };
  const where = devices.length > 1 ? `on ${devices.join(', ')}` : 'here, and this is a CPU-only machine';
  return { ok: true, summary: `warpstep works ${where}.` };
}

function render({ version, node, platform, findings, summary }: Report): string {
  const width = Math.max(...findings.map(({ name }) => name.length));
  const rows = findings.map((finding) => {
    const label = `${finding.status.padEnd(6)}  ${finding.name.padEnd(width)}  `;
    const text = finding.status === 'ok' ? finding.detail : `${finding.detail}\nRemedy: ${finding.remedy}`;
    return label + text.replaceAll('\n', `\n${' '.repeat(label.length)}`);
  });
  return [`warpstep ${version}, Node ${node}, ${platform}`, '', ...rows, '', summary].join('\n');
}

export async function doctorCommand(args: string[]): Promise<number> {
  const { values } = parseArgs({ args, options: { json: { type: 'boolean' }, help: { type: 'boolean', short: 'h' } } });
  if (values.help) {
    console.log(USAGE);
    return 0;
  }
  const examination = await examine();
  const report: Report = {
    ...summarize(examination),
    version: manifest.version,
    node: process.versions.node,
    platform: `${process.platform}-${process.arch}`,
    ...examination,
  };
  console.log(values.json ? JSON.stringify(report, undefined, 2) : render(report));
  return report.ok ? 0 : 1;
}
