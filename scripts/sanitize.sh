#!/usr/bin/env bash
# Runs the CPU tests under a sanitizer, on a build of their own:  scripts/sanitize.sh address|thread [ava's arguments]
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1-} in
  address) runtime=libasan.so ;;
  thread) runtime=libtsan.so ;;
  *)
    echo "usage: $0 address|thread [ava's arguments]" >&2
    exit 2
    ;;
esac
export WARPSTEP_SANITIZE=$1 WARPSTEP_PREBUILD=$PWD/.cache/sanitize-$1 WARPSTEP_DEVICE=cpu
shift

node scripts/setup.mjs
WARPSTEP_CUDA=OFF CXX=g++ node dist/cli/main.js build --out "$WARPSTEP_PREBUILD"

# Reports go to files, so that one from a child process counts even if the test expected that child to fail.
reports=$WARPSTEP_PREBUILD/reports
rm -rf "$reports"
mkdir "$reports"
# Tests ask for absurd sizes on purpose, and must get ERR_OUT_OF_MEMORY. V8 and Node handle their own signals.
common="log_path='$reports/report':allocator_may_return_null=1:handle_segv=0"
# A small quarantine keeps freed memory from looking like a leak to the tests that watch resident memory.
export ASAN_OPTIONS=$common:detect_leaks=0:quarantine_size_mb=4
export UBSAN_OPTIONS=$common:print_stacktrace=1
# process.exit() ends a process without joining its threads, which is no leak.
export TSAN_OPTIONS=$common:exitcode=0:report_thread_leaks=0:suppressions="'$PWD/scripts/thread-sanitizer.supp'"

# Node is not built with the sanitizer, whose runtime has to be loaded first. Child processes inherit it, and a shell
# crashes under ThreadSanitizer unless libstdc++ is loaded too.
status=0
LD_PRELOAD="$(g++ -print-file-name=$runtime) libstdc++.so.6" node node_modules/.bin/ava --timeout 20m "$@" || status=$?

if grep -rlE 'ERROR: |WARNING: ThreadSanitizer|runtime error: ' "$reports" | xargs -rd '\n' cat | grep ''; then
  echo "The sanitizer's reports are above, and in $reports" >&2
  exit 1
fi
exit $status
