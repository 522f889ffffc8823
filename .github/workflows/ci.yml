name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      # The runner has no GPU, and PyTorch's CPU build is gigabytes smaller.
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones this checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
          cache: pip
      - run: bash .ci/run
