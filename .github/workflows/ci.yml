name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  check:
    name: ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, test-newest-python, test-onednn, test-cuda-compile, examples, wheel-check, asv-quick, asv-compare, test-dpnp, test-sycl, test-pocl]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests rebuild past releases
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.target == 'test-dpnp' && '3.14' || '3.11' }}
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.target == 'test-onednn' || matrix.target == 'test-newest-python' || matrix.target == 'test-pocl'
      - run: make ${{ matrix.target }}

  on-debian:
    name: ${{ matrix.target }}
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # These unpack Debian's packages.
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test-intel-compile, test-arm]
    steps:
      - uses: actions/checkout@v4
      - run: make ${{ matrix.target }}

  other-systems:
    name: test on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install ".[test]"
      - run: python -m pytest -n auto --ignore=tests/gpu
