name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The minimum version that Cargo.toml promises.
  RUSTUP_TOOLCHAIN: "1.95"
  CARGO_INCREMENTAL: "0"

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, cargo xtask dist rust, cargo xtask dist python]
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: actions/setup-python@v5
        with:
          # The minimum version that pyproject.toml promises.
          python-version: "3.11"
      # torch takes several gigabytes, and `dist` installs two releases of it.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target/*
            !target/venv
          key: ${{ runner.os }}-${{ env.RUSTUP_TOOLCHAIN }}-${{ strategy.job-index }}-${{ hashFiles('Cargo.lock') }}
      - run: ${{ matrix.command }}

  dependencies:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo install --locked cargo-deny --version 0.19.0
      - run: cargo deny check
