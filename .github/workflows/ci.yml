# Every check here is a make target or .ci/run, so each can be run in a clone.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14", "3.x"] # 3.x is the newest.
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The tests run each release from its commit.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make lint
      - run: make test
      - run: make test-compiled ARGS='-m "not system"'

  everything:
    name: Real clients, clusters and installs
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: debian:12 # .ci/run installs Debian's packages.
      # The tests of a full disk mount a small file system in a user namespace.
      options: --init --security-opt seccomp=unconfined --security-opt apparmor=unconfined
    steps:
      - name: Install what the checkout and the set-up need
        run: apt-get update -qq && apt-get install -y -qq bzip2 ca-certificates curl git python3
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: git config --global --add safe.directory '*'
      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  wheels:
    name: Wheels on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - run: python -m pip install 'cibuildwheel>=3'
      - run: python -m cibuildwheel --output-dir wheelhouse # Configured in pyproject.toml.
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
