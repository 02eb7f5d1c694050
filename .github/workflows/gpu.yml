name: GPU

# Started by hand: a self-hosted runner must not run code from pull requests, and a repository may have none.
on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gpu:
    # Its python3 needs NumPy, pytest, and TensorFlow or PyTorch built for CUDA.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: ci/gpu.sh
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-report
          path: build/gpu
