name: Slow and GPU tests

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    container: python:3.12-bookworm
    env:
      TE_PLUGIN_CUDA: "off"
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install -y --no-install-recommends dataset-fashion-mnist python3.11-doc
      - run: python3 -m venv .venv && .venv/bin/pip install -q -e ".[test]"
      - run: .venv/bin/pytest -n auto -m slow
      - run: ../.venv/bin/python -m differential 0 500
        working-directory: tests

  gpu:
    # Set this repository variable to the label of a runner with a Hopper GPU.
    if: vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 120
    env:
      TE_PLUGIN_CUDA: "on"
      SKBUILD_CMAKE_DEFINE: TE_PLUGIN_ARCHITECTURES=90a-real
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install -q -e ".[cuda,test]"
      # Without a working GPU the tests below would skip, and the job would pass.
      - run: .venv/bin/python -c "import te_plugin as te; assert te.capabilities().extension_loaded and te.is_fp8_supported()"
      - run: .venv/bin/te-plugin doctor --check
      - run: .venv/bin/pytest -n 8 -m gpu
        env:
          XLA_FLAGS: --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false
      - run: ../.venv/bin/python -m whole_models 0 100
        working-directory: tests
