# What .ci/release has no machine or no time for: the tests on real macOS, Windows and ARM, and those of
# the optimised prebuilt addons.
name: Platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The README's commands, with each system's own compiler and shell.
  clone:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2022]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - run: npm ci
      - run: npm run example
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
      - run: npm pack
      - uses: actions/upload-artifact@v4
        with:
          name: tarball
          path: tensorkeep-*.tgz
          if-no-files-found: error

  # The symbols of that tarball's addons; Bun, Deno, Wine and qemu-user; the quick tests on other Nodes.
  runtimes:
    needs: pack
    runs-on: ubuntu-24.04
    container: node:20-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/download-artifact@v5
        with:
          name: tarball
      - run: npm ci && tar -xzf tensorkeep-*.tgz
      - run: npx vitest run --project platforms
        env:
          TEST_PREBUILDS: package/prebuilds
      - run: npm run test:nodes

  # The scenarios, with the prebuilt addons of that tarball.
  tarball:
    needs: pack
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2022]
        node: [20, 26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 15
    steps:
      # Without package.json, so that `tensorkeep` means the installed package.
      - uses: actions/checkout@v5
        with:
          sparse-checkout: /test/
          sparse-checkout-cone-mode: false
      - uses: actions/setup-node@v5
        with:
          node-version: ${{ matrix.node }}
      - uses: actions/download-artifact@v5
        with:
          name: tarball
      - run: npm init --yes && npm pkg set name=user type=module && npm install ./tensorkeep-*.tgz
        shell: bash
      - run: node test/platforms/scenarios.js

  # The same on the oldest glibc that the addon is built for, and on musl.
  container:
    needs: pack
    strategy:
      fail-fast: false
      matrix:
        include:
          - { image: "rockylinux:8", setup: "dnf --assumeyes module install nodejs:22" }
          - { image: "node:24-alpine", setup: "true" }
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          sparse-checkout: /test/
          sparse-checkout-cone-mode: false
      - uses: actions/download-artifact@v5
        with:
          name: tarball
      - run: >
          docker run --volume "$PWD:/user" --workdir /user '${{ matrix.image }}' sh -c
          '${{ matrix.setup }} && npm init --yes && npm pkg set type=module &&
          npm install ./tensorkeep-*.tgz && node test/platforms/scenarios.js'
