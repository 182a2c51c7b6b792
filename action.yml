name: kernel-harness gate
description: Fail a pull request that breaks or slows a kernel, and point at the lines that did it.
inputs:
  arguments:
    description: Further arguments for `harness gate`, split at spaces.
    default: --base-policy
  python-version:
    description: The Python to run on.
    default: "3.11"
  toolchain:
    description: What to install with pip before the harness.
    default: torch==2.13.0 triton==3.7.1
  artifact:
    description: The name that the report is uploaded under.
    default: kernel-harness-report
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}
    # GitHub scopes what a pull request saves to that pull request, so a fork cannot poison other runs.
    - uses: actions/cache@v4
      with:
        path: |
          ~/.cache/pip
          ~/.cache/kernel-harness
          ~/.triton/cache
        key: kernel-harness ${{ runner.os }} ${{ inputs.python-version }} ${{ inputs.toolchain }}
    - name: Install
      shell: bash
      env:
        TOOLCHAIN: ${{ inputs.toolchain }}
      run: |
        read -ra toolchain <<<"$TOOLCHAIN"
        python -m pip install --quiet "${toolchain[@]}" "$GITHUB_ACTION_PATH"
    - name: Gate
      shell: bash
      env:
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        read -ra arguments <<<"$ARGUMENTS"
        out="$RUNNER_TEMP/kernel-harness"
        # The report quotes the package's own words, which must not be taken for workflow commands.
        pause=$(python -c 'import secrets; print(secrets.token_hex())')
        echo "::stop-commands::$pause"
        status=0
        harness gate "${arguments[@]}" --out "$out" || status=$?
        echo "::$pause::"
        if [ -f "$out/report.json" ]; then
          harness report "$out" --format markdown >>"$GITHUB_STEP_SUMMARY"
          harness report "$out" --format html >"$out/report.html"
          harness report "$out" --format junit >"$out/junit.xml"
          harness report "$out" --format annotations
        fi
        exit "$status"
    - if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/kernel-harness
