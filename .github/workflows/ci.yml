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

jobs:
  checks:
    name: ${{ matrix.command }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        command:
          - bash .ci/run
          - make demo
          - make installs
          - make matrix ARGS="--python 3.11"
        include:
          - python: "3.12"
            command: make matrix ARGS="--python 3.12"
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip and uv cannot install from a shallow clone's URL.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}
