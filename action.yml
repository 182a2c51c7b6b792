name: kernel-harness gate
description: Fail a pull request that breaks or slows a kernel, and point at the lines that did it.
inputs:
  arguments:
    description: Further arguments for `harness gate`. They may take several lines, and are quoted as in a shell.
    default: --base-policy
  folder:
    description: The project's folder, if it is not the top of the repository.
    default: .
  python-version:
    description: The Python to run on.
    default: "3.11"
  toolchain:
    description: What to install with pip before the harness, written likewise.
    default: torch==2.13.0 triton==3.7.1
  requirements:
    description: What else the project's tests need, as arguments for `pip install`.
    default: ""
  artifact:
    description: The name that the report is uploaded under. In a matrix, the default ends with the job's name and number.
    default: kernel-harness-report
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
    - name: Name the cache and the artifact
      id: names
      shell: bash
      env:
        INSTALLED: ${{ inputs.python-version }} ${{ inputs.toolchain }} ${{ inputs.requirements }}
        ARGUMENTS: ${{ inputs.arguments }}
        ARTIFACT: ${{ inputs.artifact }}
        JOB_INDEX: ${{ strategy.job-index }}
        JOB_TOTAL: ${{ strategy.job-total }}
      run: |
        # A cache key may hold no comma.
        digest=$(python -I -c 'import hashlib, os; print(hashlib.sha256(os.environb[b"INSTALLED"]).hexdigest())')
        tests=$(printf '%s' "$INSTALLED $ARGUMENTS" | python -I -c 'import hashlib, sys; print(hashlib.sha256(sys.stdin.buffer.read()).hexdigest())')
        if [ "$ARTIFACT" = kernel-harness-report ] && [ "${JOB_TOTAL:-1}" != 1 ]; then
          ARTIFACT="$ARTIFACT-${GITHUB_JOB:-job}-$JOB_INDEX"
        fi
        printf 'cache=%s\ntests=%s\nartifact=%s\n' "$digest" "$tests" "${ARTIFACT//$'\n'/}" >>"$GITHUB_OUTPUT"
    # GitHub scopes what a pull request saves to that pull request, so a fork cannot poison other runs.
    - uses: actions/cache@v5
      with:
        path: |
          ~/.cache/pip
          ~/.cache/kernel-harness
          ~/.triton/cache
        key: kernel-harness-${{ runner.os }}-${{ steps.names.outputs.cache }}
    # What the last step saved for the base, or else for the latest commit that has any.
    - id: base
      uses: actions/cache/restore@v5
      with:
        path: ~/.cache/kernel-harness/tests
        key: kernel-harness-tests-${{ runner.os }}-${{ steps.names.outputs.tests }}-${{ github.event.pull_request.base.sha || github.sha }}
        restore-keys: kernel-harness-tests-${{ runner.os }}-${{ steps.names.outputs.tests }}-
    - name: Install
      shell: bash
      env:
        TOOLCHAIN: ${{ inputs.toolchain }}
        REQUIREMENTS: ${{ inputs.requirements }}
      run: |
        source "$GITHUB_ACTION_PATH/action/words.sh"
        index=()
        # PyPI's torch brings gigabytes of CUDA libraries. pip prefers the CPU build, as its version ends in +cpu.
        if ! nvidia-smi -L >/dev/null 2>&1 && [[ "$TOOLCHAIN" != *index-url* ]]; then
          index=(--extra-index-url https://download.pytorch.org/whl/cpu)
        fi
        split_words toolchain "$TOOLCHAIN"
        toolchain=("${words[@]}")
        split_words requirements "$REQUIREMENTS"
        python -m pip install --quiet "${index[@]}" "${toolchain[@]}" "$GITHUB_ACTION_PATH"
        # Apart, since one requirement with a hash makes pip ask for a hash of all the others.
        if [ "${#words[@]}" != 0 ]; then
          python -m pip install --quiet "${index[@]}" "${words[@]}"
        fi
    - name: Gate
      shell: bash
      working-directory: ${{ inputs.folder }}
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
      run: |
        source "$GITHUB_ACTION_PATH/action/words.sh"
        split_words arguments "$ARGUMENTS"
        # A push has no base of its own.
        export GITHUB_BASE_REF="${GITHUB_BASE_REF:-$DEFAULT_BRANCH}"
        out="$RUNNER_TEMP/kernel-harness"
        rm -f "$out/report.json"
        # The report quotes the package's own words, which must not be taken for workflow commands.
        pause=$(python -I -c 'import secrets; print(secrets.token_hex())')
        echo "::stop-commands::$pause"
        # A cancelled job signals this shell alone, and the harness needs the signal to save what it has.
        harness gate "${words[@]}" --out "$out" &
        gate=$!
        trap 'cancelled=yes; kill -TERM "$gate" 2>/dev/null || true' INT TERM
        cancelled=yes
        while [ -n "$cancelled" ]; do
          cancelled= status=0
          wait "$gate" || status=$?
        done
        echo "::$pause::"
        if [ -f "$out/report.json" ]; then
          harness report "$out" --format markdown >>"$GITHUB_STEP_SUMMARY"
          harness report "$out" --format html >"$out/report.html"
          harness report "$out" --format junit >"$out/junit.xml"
          harness report "$out" --format annotations
        fi
        exit "$status"
    - if: ${{ always() }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ steps.names.outputs.artifact }}
        path: ${{ runner.temp }}/kernel-harness
    - name: Fill the cache for pull requests
      id: fill
      continue-on-error: true
      if: ${{ !cancelled() && github.event_name == 'push' && github.ref == format('refs/heads/{0}', github.event.repository.default_branch) }}
      shell: bash
      working-directory: ${{ inputs.folder }}
      env:
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        source "$GITHUB_ACTION_PATH/action/words.sh"
        split_words arguments "$ARGUMENTS"
        pause=$(python -I -c 'import secrets; print(secrets.token_hex())')
        echo "::stop-commands::$pause"
        status=0
        harness gate "${words[@]}" --fill-cache || status=$?
        echo "::$pause::"
        exit "$status"
    - if: ${{ !cancelled() && steps.fill.outcome == 'success' }}
      uses: actions/cache/save@v5
      with:
        path: ~/.cache/kernel-harness/tests
        key: ${{ steps.base.outputs.cache-primary-key }}
