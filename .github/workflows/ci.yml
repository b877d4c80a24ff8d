name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian has the software drivers and Chromium as plain packages.
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 40
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # .ci/examples takes the released examples from the history.
      - run: git config --global --add safe.directory "$PWD"
      - uses: mamba-org/setup-micromamba@v2 # For Mesa 26 and llama.cpp.
        with:
          init-shell: none
      - run: bash .ci/run
