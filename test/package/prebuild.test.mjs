// The guards of `npm run prebuild`. The listings are in the form that readelf and cuobjdump print.
import { checkGpuCode, checkLinking } from '../../scripts/prebuild/inspect.mjs';
import { runFixture } from '../helpers/child.mjs';
import test from '../helpers/test.mjs';

const PORTABLE = `
 0x0000000000000001 (NEEDED)             Shared library: [libc.so.6]
  0x0010:   Name: GLIBC_2.2.5  Flags: none  Version: 3
  0x0020:   Name: GLIBC_2.28  Flags: none  Version: 2`;
const failures = (elf) => checkLinking(elf).flatMap(({ ok, text }) => (ok ? [] : [text]));

test('an addon that needs only an old glibc passes', (t) => {
  t.deepEqual(failures(PORTABLE), []);
});

for (const [cause, line] of [
  ['libstdc++.so.6', ' 0x0000000000000001 (NEEDED)             Shared library: [libstdc++.so.6]'],
  ['GLIBC_2.34', '  0x0030:   Name: GLIBC_2.34  Flags: none  Version: 4'],
  ['GLIBC_ABI_DT_RELR', '  0x0030:   Name: GLIBC_ABI_DT_RELR  Flags: none  Version: 4'],
  ['/opt/lib', ' 0x000000000000000f (RPATH)              Library rpath: [/opt/lib]'],
]) {
  test(`an addon that needs ${cause} is refused`, (t) => {
    const found = failures(`${PORTABLE}\n${line}`);
    t.is(found.length, 1);
    t.true(found[0].includes(cause));
  });
}

test('each architecture must be there, with its PTX unless it is -real', (t) => {
  const listing = 'ELF file    1: warpstep.1.sm_75.cubin\nELF file    2: warpstep.2.sm_120.cubin\n';
  t.true(checkGpuCode(listing, '75-real;120-real').ok);
  t.false(checkGpuCode(listing, '75-real;90-real').ok);
  t.false(checkGpuCode(listing, '75-real;120').ok);
  t.true(checkGpuCode(`${listing}PTX file    1: warpstep.1.sm_120.ptx\n`, '75-real;120').ok);
});

test('there is no prebuild without CUDA', async (t) => {
  const { code, stderr } = await runFixture('../../scripts/prebuild/main.mjs', [], { env: { WARPSTEP_CUDA: 'OFF' } });
  t.is(code, 1);
  t.regex(stderr, /must have the CUDA back end/);
});
