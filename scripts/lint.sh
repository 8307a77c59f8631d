#!/usr/bin/env bash
# Runs the named checks, or all of them. None needs a build.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
PATH=$PWD/node_modules/.bin:$PATH:$PWD/.cache/tools/bin

# Runs a command on the repository's files that match the patterns before `--`.
on_files() {
  local patterns=()
  while [[ $1 != -- ]]; do
    patterns+=("$1")
    shift
  done
  git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}" | xargs -0r "${@:2}"
}

check() {
  case $1 in
    types) tsc --project tsconfig.check.json ;;
    eslint) eslint --max-warnings 0 . ;;
    prettier) prettier --check --log-level warn . ;;
    clang-format) on_files '*.cpp' '*.h' '*.cu' '*.cuh' -- clang-format-19 --dry-run --Werror ;;
    shellcheck) on_files '*.sh' .ci/run -- shellcheck ;;
    actionlint) actionlint ;;
    ruff) ruff check --quiet . && ruff format --check --quiet . ;;
    *) echo "no such check; choose from: ${all[*]}" >&2 && false ;;
  esac
}

all=(types eslint prettier clang-format shellcheck actionlint ruff)
(($#)) || set -- "${all[@]}"
status=0
for name; do
  if check "$name"; then echo "ok      $name"; else echo "failed  $name" && status=1; fi
done
exit $status
