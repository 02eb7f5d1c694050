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
  test:
    name: ${{ matrix.environment }}
    # The last image that has Python 3.7.
    runs-on: ubuntu-22.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        environment:
          - py37-tf115
          - py38-tf212
          - py39-tf215
          - py310-tf216
          - py311-tf219
          - py313-tf222
          - tf_slim
          - tf_gan
          - tf_contrib
          - niftynet
          - keras
          - torch
          - upgrade-record upgrade
          - lint
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # tox.ini says which one an environment takes. The last is the one that runs tox.
          python-version: |
            3.7
            3.8
            3.9
            3.10
            3.11
            3.13
            3.12
      - run: ci/test.sh ${{ matrix.environment }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.environment }}
          path: build/results/*.json
          if-no-files-found: ignore

  report:
    needs: test
    if: ${{ !cancelled() }}
    runs-on: ubuntu-22.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: build/results
          merge-multiple: true
      - run: ci/test.sh report
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: build/report.html
