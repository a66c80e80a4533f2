# Builds and checks every package for a tag. Uploading is left to a person: docs/releasing.md.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUST_VERSION: "1.100"

defaults:
  run:
    shell: bash

jobs:
  package:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: linux-amd64, runner: ubuntu-24.04 }
          - { platform: linux-arm64, runner: ubuntu-24.04-arm }
          - { platform: darwin-amd64, runner: macos-15-intel }
          - { platform: darwin-arm64, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-node@v5
        with: { node-version: 26, package-manager-cache: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.13" }

      # On Debian 12, since a binary needs a glibc about as new as the one that it was built with.
      - name: Package for Linux
        if: runner.os == 'Linux'
        run: |
          docker run --rm --user "$(id -u):$(id -g)" --env CARGO_HOME=/tmp/cargo \
            --volume "$PWD:/source" --workdir /source \
            "rust:$RUST_VERSION-bookworm" \
            sh -c 'rustup component add llvm-tools && deployment/package.py --all-platforms'
      - name: Package for macOS
        if: runner.os == 'macOS'
        run: |
          rustup toolchain install "$RUST_VERSION" --profile minimal
          RUSTUP_TOOLCHAIN=$RUST_VERSION deployment/package.py --all-platforms

      - name: Compare the tag with the version
        if: github.ref_type == 'tag'
        run: test -f "dist/mcpizer-${GITHUB_REF_NAME#v}.crate"
      - name: Install each package, and use it
        run: |
          verification/get-peers node
          verification/install/check.py archive npm wheel
      - name: Leave what all platforms make alike to one of them
        if: matrix.platform != 'linux-amd64'
        run: rm dist/*.crate dist/mcpizer-[0-9]*.tgz
      - uses: actions/upload-artifact@v6
        with:
          name: packages-${{ matrix.platform }}
          path: dist
          if-no-files-found: error

  # The Seatbelt profile, which the tests on Linux cannot run.
  macos-sandbox:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - name: Confine a server
        run: |
          rustup toolchain install "$RUST_VERSION" --profile minimal
          export RUSTUP_TOOLCHAIN=$RUST_VERSION
          cargo build --locked --package mcpizer
          cargo test --locked --package mcpizer-acceptance --test acceptance sandbox_on_any_system

  image:
    needs: package
    strategy:
      matrix:
        include:
          - { platform: linux-amd64, runner: ubuntu-24.04 }
          - { platform: linux-arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/download-artifact@v7
        with:
          name: packages-${{ matrix.platform }}
          path: dist
      - run: docker build --file deployment/Dockerfile --tag mcpizer dist
      - name: Start it, call through it, and stop it
        run: |
          trap 'docker logs gateway' EXIT
          key=$(openssl rand -hex 32)
          docker run --detach --name gateway --publish 127.0.0.1:8080:8080 \
            --read-only --cap-drop ALL --volume /home/nonroot --volume "$PWD/examples:/etc/mcpizer:ro" \
            --env MCPIZER_ISSUER=bots --env "DEMO_HELPDESK_KEY=$key" \
            --env DEMO_READER_TOKEN=sample-reader-token mcpizer
          curl --fail --retry 10 --retry-all-errors --retry-delay 1 http://127.0.0.1:8080/ready
          curl --fail http://127.0.0.1:8080/mcp --header "Authorization: Bearer $key" \
            --json '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"handbook__search","arguments":{"query":"refund"}}}' |
            jq --exit-status '.result | .content and (.isError | not)'
          docker stop gateway
          test "$(docker inspect --format '{{.State.ExitCode}} {{.Config.User}}' gateway)" = "0 65532:65532"

  release:
    needs: [package, macos-sandbox, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/download-artifact@v7
        with: { pattern: packages-*, merge-multiple: true, path: dist }
      - run: sha256sum mcpizer-* > SHA256SUMS
        working-directory: dist
      - uses: actions/upload-artifact@v6
        with: { name: release, path: dist }
      - name: Ask whether it may be published
        run: |
          rustup toolchain install "$RUST_VERSION" --profile minimal
          RUSTUP_TOOLCHAIN=$RUST_VERSION deployment/publish.py
