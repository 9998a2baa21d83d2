name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: weights-${{ hashFiles('src/slotseg/backbones/hub.py') }}
      - run: scripts/test

  fast-tests:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: uv venv
      - run: uv pip install --constraints constraints.txt --editable ".[dev]"
      - run: uv run --no-project pytest -m "not slow"
      - run: uv run --no-project slotseg demo
