name: Nightly search

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  search:
    name: ${{ matrix.environment }}
    runs-on: ubuntu-24.04
    timeout-minutes: 80
    strategy:
      fail-fast: false
      matrix:
        environment: [py313-tf222, keras, torch, lightning, transformers, accelerate]
    env:
      # Another seed each night. A failure prints the command that draws its scenarios again.
      TRAINSPEC_SEARCH: --seconds 1800 --seed ${{ github.run_number }}
    steps:
      - uses: actions/checkout@v7
      - name: Allow user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.11
            3.13
            3.12
      - run: ci/test.sh ${{ matrix.environment }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: search-${{ matrix.environment }}
          path: build/search/*.html
