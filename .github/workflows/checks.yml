name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/cache@v6
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/uv
          key: ${{ runner.os }}-${{ hashFiles('pyproject.toml', '.python-version', 'tools/install.py') }}
      - run: .ci/run
      - run: make resolve

  # The whole suite needs Linux's signals and packages. Elsewhere: the install, the numerics and a user's commands.
  systems:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1" # nerfstudio prints emoji, and Windows' pipes are not UTF-8
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - if: runner.os == 'Linux'
        run: make setup
      - run: python tools/install.py --dev
      - run: echo "$GITHUB_WORKSPACE/.venv/${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}" >> "$GITHUB_PATH"
      - run: pytest tests/render/test_renderer.py tests/network/test_mast3r_goldens.py tests/network/test_mast3r_layers.py
      - name: Train and export
        run: |
          mac-splat rooms --count 3 --output rooms
          ns-train mac-splat-lite --data rooms --timestamp run --max-num-iterations 2 --vis tensorboard \
            --machine.device-type cpu --pipeline.model.network.image-size 128
          ns-export gaussian-splat --load-config outputs/rooms/mac-splat-lite/run/config.yml --output-dir exports
      - name: Reconstruct with no cameras
        run: |
          samples=$(python -c "import skimage.data; print(*skimage.data.__path__, end='')")
          mac-splat reconstruct "$samples/motorcycle_left.png" "$samples/motorcycle_right.png" \
            --output motorcycle --export html colmap
          mac-splat render motorcycle --cameras motorcycle/transforms.json --output renders
