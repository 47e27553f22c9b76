name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Together these are `make lint` and `make matrix`, and the suite on newer Pythons.
  make:
    name: ${{ matrix.target }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: lint, python: "3.11" }
          - { target: test-2.9.0, python: "3.11" }
          - { target: test-2.13.0, python: "3.11" }
          - { target: test-2.14.1, python: "3.11" }
          - { target: test-2.14.1, python: "3.13" }
          - { target: test-2.14.1, python: "3.14" }
          - { target: test-linter-3.11, python: "3.11" }
          - { target: test-linter-3.13, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install the CPU build of torch 2.13.0
        if: matrix.target == 'lint' || matrix.target == 'test-2.13.0'
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu torch==2.13.0
      - run: make ${{ matrix.target }}

  macos:
    runs-on: macos-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
