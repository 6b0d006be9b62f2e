import errno
import os
import shutil
import tempfile
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from macsplat_ns.cli import main


@pytest.mark.parametrize(
    ("error", "free_bytes", "expected_message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 0, "{directory} is full.*TMPDIR"),
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)), 2**40, "{directory} is full.*TMPDIR"),
        (OSError("9216 requested and 992 written"), 0, "{directory} is full.*TMPDIR"),
        (OSError(errno.EIO, os.strerror(errno.EIO)), 2**40, "Input/output error"),
    ],
)
def test_full_temporary_directory_is_named(tmp_path, monkeypatch, error, free_bytes, expected_message):
    image_paths = [str(tmp_path / name) for name in ("a.png", "b.png")]
    for seed, path in enumerate(image_paths):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)).save(path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    monkeypatch.setattr(Image.Image, "save", Mock(side_effect=error))
    with pytest.raises(SystemExit, match=expected_message.format(directory=tmp_path)):
        main(["reconstruct", *image_paths, "--output", str(tmp_path / "result"), "--method", "mac-splat-lite"])
