"""Other people's code, installed apart from ours and only ever called from the benchmark."""

import subprocess
import sys
from pathlib import Path

PACKAGES = "vismatch==1.4.0", "metal-gauss==0.2.1", "einops==0.8.2"  # the authors' MASt3R imports einops
FOLDER = Path(sys.prefix, "peers")


def use_peers() -> None:
    """Make `mast3r` and `metal_gauss` importable in this process."""
    stamp = FOLDER / "+".join(PACKAGES)
    if not stamp.exists():
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"
        subprocess.run([*pip, "--target", FOLDER, *PACKAGES], check=True)
        stamp.touch()
    mast3r = FOLDER / "vismatch" / "third_party" / "mast3r"
    sys.path += map(str, (FOLDER, mast3r, mast3r / "dust3r"))
