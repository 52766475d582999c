name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  metal:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: The README's first command
        run: |
          python3 -m venv .venv && . .venv/bin/activate && pip install -q . && minigen generate "Describe Paris in JSON." --schema examples/city.json --max-tokens 34
      - name: Make sure that the tests will meet Metal
        run: |
          .venv/bin/python -c "import mlx.core as mx; print(mx.device_info()); assert mx.default_device() == mx.gpu"
      - name: The README's check of the GPU's kernels
        run: |
          python3 -m venv .venv && . .venv/bin/activate && pip install -q ".[test]" && python -m pytest -m device
      - name: The README's tests
        run: |
          python3 -m venv .venv && . .venv/bin/activate && pip install -q ".[test]" && python -m pytest
