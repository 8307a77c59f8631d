name: CI

on:
  push:
    branches: [main]
    tags: ['v*']
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # These runners have no GPU: the CUDA code is compiled, and its tests show as skipped.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/tools
      - run: .ci/run

  # Makes the tarball to publish, and tests the prebuild in it.
  release:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      PREBUILDS_ONLY: '1'
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/tools
      - run: npm run prebuild
      - run: npm test
      - run: npm run test:package
      - run: npm pack
      - uses: actions/upload-artifact@v4
        with:
          name: tarball
          path: warpstep-*.tgz
          if-no-files-found: error
