#!/usr/bin/env bash
# Resolves the dependencies for each system, both with [tool.uv] and from the package metadata alone, as pip does.
set -euo pipefail
cd "$(dirname "$0")/.."
export MACOSX_DEPLOYMENT_TARGET=14.0
for system in x86_64-manylinux_2_35 aarch64-manylinux_2_35 aarch64-apple-darwin x86_64-pc-windows-msvc; do
    compile=("${UV:-uv}" pip compile --quiet pyproject.toml --no-header --no-annotate)
    compile+=(--python-platform "$system" --python-version "$(cat .python-version)")
    # docs/installing.md names these three as needing a compiler. Every other package must have a wheel.
    compile+=(--only-binary :all: --no-binary fpsample --no-binary xatlas --no-binary pyliblzfse)
    ours=$("${compile[@]}")
    plain=$("${compile[@]}" --no-config)
    echo "$system: $(grep -c == <<<"$ours") packages; $(grep -c == <<<"$plain") by the metadata alone"
    [ "$(grep -c ^opencv <<<"$ours")" = 1 ] || { echo "Not exactly one OpenCV"; exit 1; }
    [ "$(grep ^opencv <<<"$plain" | cut -d= -f3 | sort -u | wc -l)" -eq 1 ] || { echo "OpenCVs of two versions"; exit 1; }
done
