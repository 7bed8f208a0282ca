# What .ci/run cannot do on one Linux machine: real macOS, Windows and ARM.
name: platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The README's commands, with each system's own compiler and shell.
  source:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-15-intel, windows-2025, ubuntu-24.04-arm]
        node: [22, 26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: ${{ matrix.node }}
      - run: npm ci
      - run: npm run example
      - run: npm run test:scenarios
      - run: npm test

  pack:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - uses: mamba-org/setup-micromamba@v2
      - run: npm ci
      - run: npm run prebuilds
      - run: npx vitest run --project platforms binaries
        env:
          TEST_PREBUILDS: prebuilds
      - run: npm pack
      - uses: actions/upload-artifact@v4
        with:
          name: tarball
          path: tensorkeep-*.tgz
          if-no-files-found: error

  # The cross-compiled addons, out of the tarball, on the systems that they are for.
  prebuilt:
    needs: pack
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-15-intel, windows-2025, ubuntu-24.04-arm]
        image: ['']
        include:
          - { os: ubuntu-24.04, image: 'node:24-alpine' }
          - { os: ubuntu-24.04, image: 'registry.access.redhat.com/ubi8/nodejs-22-minimal' }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          sparse-checkout: /test/
          sparse-checkout-cone-mode: false
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - uses: actions/download-artifact@v5
        with:
          name: tarball
      - run: |
          echo '{ "type": "module" }' >package.json
          npm install ./tensorkeep-*.tgz
      - if: matrix.image == ''
        run: node test/platforms/scenarios.js
      - if: matrix.image != ''
        run: docker run --rm --volume "$PWD:/app" --workdir /app "$IMAGE" node test/platforms/scenarios.js
        env:
          IMAGE: ${{ matrix.image }}
