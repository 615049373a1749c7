# Runs the CPU sessions side by side, and publishes one report as the job summary and as an artifact.
# It is clean under actionlint, but has not yet run on GitHub.
name: conformance

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: conformance-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # Named once, so that the report expects exactly what the matrix runs.
  SESSIONS: torch_cpu jax_cpu megengine_cpu torchrec_cpu transformers_cpu mlx_cpu keras_jax_cpu keras_torch_cpu

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - id: list
        run: echo "sessions=$(jq -cn 'env.SESSIONS | split(" ")')" >> "$GITHUB_OUTPUT"

  run:
    name: ${{ matrix.session }}
    needs: plan
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.plan.outputs.sessions) }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: | # the last is the default; MegEngine needs the first
            3.10
            3.11
      - name: Install the libraries that MegEngine loads
        if: matrix.session == 'megengine_cpu'
        run: sudo apt-get update && sudo apt-get install -y libgl1 libglib2.0-0t64
      - run: pip install "nox[uv]"
      - run: nox -s "$SESSION" -- --out "results/$SESSION"
        timeout-minutes: 45 # on the step, so that what has finished is still uploaded
        env:
          SESSION: ${{ matrix.session }}
      - uses: actions/upload-artifact@v5
        if: always()
        with:
          name: results-${{ matrix.session }}
          path: results
          overwrite: true # a job that is run again replaces its results

  report:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install .
      - uses: actions/download-artifact@v6
        continue-on-error: true # the report then shows those sessions as not run
        with:
          pattern: results-*
          path: results
          merge-multiple: true
      - run: bash .github/publish-report.sh
        env:
          SESSIONS_ENDED: ${{ needs.run.result }}
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report
          overwrite: true
