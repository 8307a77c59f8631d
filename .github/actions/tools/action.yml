name: Tools
description: Puts Node and micromamba on the PATH

runs:
  using: composite
  steps:
    - uses: actions/setup-node@v5
      with:
        node-version: 20
        cache: npm
    - uses: mamba-org/setup-micromamba@v2
      with:
        micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
        init-shell: none
    - run: echo "$RUNNER_TEMP/bin" >>"$GITHUB_PATH"
      shell: bash
