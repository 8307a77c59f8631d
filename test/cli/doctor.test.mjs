import { existsSync } from 'node:fs';
import { deviceName } from 'warpstep';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { pretending, warpstep, WITHOUT_ADDON } from './command.mjs';
import test from '../helpers/test.mjs';

async function doctor(options) {
  const { code, stdout } = await warpstep(['doctor', '--json'], options);
  const report = JSON.parse(stdout);
  return { code, ...report, about: Object.fromEntries(report.findings.map((finding) => [finding.name, finding])) };
}

deviceTest('the doctor names the binary and passes its self-test', async (t, device) => {
  const { code, ok, devices, about } = await doctor();
  t.deepEqual({ code, ok }, { code: 0, ok: true });
  t.true(devices.includes(device));
  t.true(existsSync(/^.*\.node/.exec(about.addon.detail)[0]));
  t.is(about[`self-test ${device}`].status, 'ok');
});

gpuTest('the doctor describes the driver, the GPU and the libraries', async (t, device) => {
  const { about, summary } = await doctor();
  t.regex(about.driver.detail, /^supports CUDA \d\d\.\d$/);
  t.true(about[device].detail.startsWith(`${deviceName(device)}, sm_`));
  t.regex(about.cuBLAS.detail, /^1\d\.\d+\.\d+$/);
  t.regex(about.cuDNN.detail, /^9\.\d+\.\d+$/);
  t.regex(about.NVRTC.detail, /^1\d\.\d$/);
  t.regex(about.NCCL.detail, /^2\.\d+\.\d+$/);
  t.true(summary.includes(device));
});

test('a machine without a driver is fine, and is called CPU-only', async (t) => {
  const { code, stdout } = await warpstep(['doctor'], pretending({}));
  t.is(code, 0);
  t.regex(stdout, /^absent +driver +no NVIDIA driver\n +Remedy: .*525 or newer/m);
  t.regex(stdout, /this is a CPU-only machine\.\n$/);
});

test('a library has a version or a remedy, and is not required', async (t) => {
  const { code, about } = await doctor(pretending({ nccl: 22809, cudnn: 91901 }));
  t.is(code, 0);
  t.like(about.NCCL, { status: 'ok', detail: '2.28.9' });
  t.like(about.cuDNN, { status: 'ok', detail: '9.19.1' });
  t.like(about.cuBLAS, { status: 'absent', remedy: 'Install it.' });
});

const pascal = { name: 'Tesla P100', capability: 60, memoryBytes: 2 ** 34 };
for (const [title, cuda, remedy] of [
  ['a build without CUDA', { driverVersion: 13000, runtimeVersion: 0 }, /nvcc on PATH.*npx warpstep build/],
  ['an old driver', { driverVersion: 11080, failure: 'insufficient driver' }, /CUDA 11\.8.*12\.9.*Update/],
  ['an old GPU', { driverVersion: 12040, gpus: [pascal] }, /Tesla P100 is sm_60.*sm_75/],
]) {
  test(`a GPU lost to ${title} is a failure, unless the CPU is asked for`, async (t) => {
    const { code, ok, about } = await doctor(pretending({ cuda }));
    t.deepEqual({ code, ok }, { code: 1, ok: false });
    t.regex(about['default device'].remedy, remedy);

    const onCpu = await doctor(pretending({ cuda }, { WARPSTEP_DEVICE: 'cpu' }));
    t.is(onCpu.code, 0);
    t.regex((onCpu.about.GPUs ?? onCpu.about['cuda:0']).remedy, remedy);
  });
}

test('a CUDA_VISIBLE_DEVICES that matches no GPU is a failure, unless it hides them on purpose', async (t) => {
  for (const [visible, expected] of [
    ['3', 1],
    ['GPU-0123abcd', 1],
    ['', 0],
    ['-1', 0],
  ]) {
    const { code, about } = await doctor(
      pretending({ cuda: { driverVersion: 13000 } }, { CUDA_VISIBLE_DEVICES: visible }),
    );
    t.is(code, expected, `with '${visible}'`);
    t.regex(about.GPUs.remedy, /check CUDA_VISIBLE_DEVICES/);
  }
});

test("the doctor ignores a cluster's WORLD_SIZE", async (t) => {
  t.like(await doctor(pretending({}, { WORLD_SIZE: '2' })), { code: 0, ok: true });
});

test('the self-test notices a wrong answer', async (t) => {
  const { code, about } = await doctor(pretending({ brokenAdam: true }));
  t.is(code, 1);
  t.like(about['self-test cpu'], { status: 'failed', detail: 'the stepped weight is 1, not 1.1' });
});

test('without an addon the doctor gives the cause and the remedy', async (t) => {
  const { code, ok, about } = await doctor({ env: WITHOUT_ADDON });
  t.deepEqual({ code, ok }, { code: 1, ok: false });
  t.regex(about.addon.detail, /No native build was found/);
  t.regex(about.addon.remedy, /npx warpstep build/);
});
