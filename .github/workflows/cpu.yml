name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  list:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      environments: ${{ steps.list.outputs.environments }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install tox tox-uv
      # The report has a job of its own. The two halves of the upgrade share a file, and so a job.
      - id: list
        shell: bash
        run: |
          environments=$(tox list --no-desc | jq -Rnc '[inputs] - ["report", "upgrade-record", "upgrade"] + ["upgrade-record upgrade"]')
          echo "environments=$environments" >> "$GITHUB_OUTPUT"

  test:
    needs: list
    name: ${{ matrix.environment }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        environment: ${{ fromJSON(needs.list.outputs.environments) }}
    steps:
      - uses: actions/checkout@v7
      # setup-python has no 3.7 for this image.
      - name: Install Python 3.7 from conda-forge
        run: |
          "$CONDA/bin/conda" create --yes --quiet --prefix "$RUNNER_TEMP/py37" --override-channels --channel conda-forge python=3.7
          mkdir "$RUNNER_TEMP/bin"
          ln -s "$RUNNER_TEMP/py37/bin/python3.7" "$RUNNER_TEMP/bin/"
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      # Ubuntu 24.04 otherwise denies the cluster cases a network of their own, and they would not run.
      - name: Allow user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - uses: actions/setup-python@v7
        with:
          # tox.ini says which one an environment takes. The last is the one that runs tox.
          python-version: |
            3.8
            3.9
            3.10
            3.11
            3.13
            3.12
      - run: ci/test.sh ${{ matrix.environment }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.environment }}
          path: build/results/*.json
          if-no-files-found: ignore

  report:
    needs: test
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v8
        with:
          pattern: results-*
          path: build/results
          merge-multiple: true
      - run: ci/test.sh report
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report
          path: build/report.html
