"""What `mac-splat doctor` looks at. It downloads nothing."""

import ctypes
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import torch

from macsplat_ns.devices import device_fault, usual_device_type
from macsplat_ns.errors import InputError
from macsplat_ns.formats.camera_files import read_json
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.gaussians import Gaussians, sh_from_colour
from macsplat_ns.network.building import SHIPPED_WEIGHTS
from macsplat_ns.network.mast3r.loading import HUB_FILENAMES
from macsplat_ns.network.settings import METHODS
from macsplat_ns.network.weights.files import NEEDED_BY_LITE, read_tensors
from macsplat_ns.objective.perceptual import alexnet_download
from macsplat_ns.render.gsplat_build import load_gsplat
from macsplat_ns.render.renderer import render

# Debian's package of each library that open3d links. nerfstudio's exporter imports it.
LIBRARIES = {
    "libusb-1.0-0": "libusb-1.0.so.0",
    "libgl1": "libGL.so.1",
    "libegl1": "libEGL.so.1",
    "libgomp1": "libgomp.so.1",
    "libx11-6": "libX11.so.6",
    "libudev1": "libudev.so.1",
    "libidn2-0": "libidn2.so.0",
}
# Those that have no wheels on some system, with what needs each.
OPTIONAL = {
    "nerfstudio": "training",
    "pycolmap": "finding many cameras quickly",
    "embreex": "depth from ScanNet++'s meshes",
}
# nerfstudio imports these at startup, and they have no wheels for Python 3.14.
SOURCE_PACKAGES = {"fpsample": "training and nerfstudio's other commands", "xatlas": "ns-export"}
TOLERANCE = 1e-3  # of a colour from 0 to 1; gsplat's kernels use fast math
CAMERA = Camera(torch.eye(4), pinhole(32.0, 32.0, 16.5, 16.5), (33, 33))


@dataclass(frozen=True)
class Finding:
    text: str
    fix: str | None = None
    is_fault: bool = False
    """Weights that are missing are not one, since they download on first use. Damaged ones are."""


def check_device() -> Iterator[Finding]:
    yield Finding(f"PyTorch {torch.__version__}, with {torch.get_num_threads()} CPU threads")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield Finding(f"GPU {index}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}")
    if (device := usual_device_type()) != "cpu" and (fault := device_fault(device)):
        yield Finding("The GPU cannot be used, so everything but training runs on the CPU", fault, is_fault=True)
    elif device == "mps":
        yield Finding("Apple's GPU runs the networks, and the CPU renders")
    elif device == "cpu":
        fix = "Unset CUDA_VISIBLE_DEVICES, or install a PyTorch for the CUDA version that nvidia-smi shows."
        yield Finding("No GPU, so everything runs on the CPU", fix if shutil.which("nvidia-smi") else None)


def check_rendering() -> Iterator[Finding]:
    """Red, green and blue Gaussians, one behind another. At the centre pixel each covers half of what is left."""
    gaussians = Gaussians(
        means=torch.tensor([[0, 0, 2.0], [0, 0, 3.0], [0, 0, 4.0]]),
        scales=torch.tensor([0.4, 0.1, 0.2]).repeat(3, 1),
        quats=torch.tensor([[1, 0, 0, 0], [0.8, 0, 0, 0.6], [0.6, 0, 0.8, 0]]),
        opacities=torch.full((3,), 0.5),
        sh=sh_from_colour(torch.eye(3))[:, None],
    )
    try:
        on_cpu = render(gaussians, CAMERA).colour
        yield compared("The CPU's render", "the exact value", on_cpu[16, 16] - torch.tensor([0.5, 0.25, 0.125]))
        if torch.cuda.is_available() and not device_fault("cuda"):
            load_gsplat(torch.device("cuda"), retry=True)
            on_gpu = render(gaussians.map(torch.Tensor.cuda), CAMERA).colour
            yield compared("The GPU's render", "the CPU's", on_gpu.cpu() - on_cpu)
    except Exception as error:  # a compiler or a driver can fail in any way, and the other checks should still run
        yield Finding("Rendering failed", f"{error}", is_fault=True)


def compared(subject: str, reference: str, difference: torch.Tensor) -> Finding:
    error = float(difference.abs().max())
    if error <= TOLERANCE:
        return Finding(f"{subject} matches {reference}, to {error:.0e}")
    fix = "pip install --force-reinstall numba gsplat==1.4.0, and delete ~/.cache/torch_extensions"
    return Finding(f"{subject} differs from {reference} by {error:.0e}", fix, is_fault=True)


def check_weights() -> Iterator[Finding]:
    if fault := fault_in(SHIPPED_WEIGHTS):
        yield Finding(f"The weights that come with mac-splat-lite. {fault}", "Install mac-splat again.", is_fault=True)
    (dinov2, vgg), full = NEEDED_BY_LITE, METHODS["mac-splat"]
    yield on_hub("mac-splat-lite", dinov2, "model.safetensors", "config.json")
    yield on_hub("mac-splat-lite's training and evaluation", vgg, "model.safetensors")
    for repository, filename in HUB_FILENAMES.items():
        yield on_hub("mac-splat", repository, filename)
    yield on_hub("mac-splat's training and trained runs", full.semantics, "model.safetensors")
    yield check_alexnet()


def check_alexnet() -> Finding:
    url, path = alexnet_download()
    text = "AlexNet, for mac-splat's training and evaluation"
    fix = f"curl --create-dirs --output {shlex.quote(str(path))} {url}"
    if not path.is_file():
        return Finding(text, fix)
    if fault := fault_in(path):
        return Finding(f"{text}. {fault}", fix, is_fault=True)
    return Finding(text)


def on_hub(use: str, repository: str, *filenames: str) -> Finding:
    text, download = f"{repository}, for {use}", ["hf", "download", repository]
    missing, damaged = [], {}
    for name in filenames:
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        if not isinstance(cached, str):
            missing.append(name)
        elif fault := fault_in(Path(cached)):
            damaged[name] = fault
    if damaged:
        fix = shlex.join([*download, *damaged, *missing, "--force-download"])
        return Finding(f"{text}. {' '.join(damaged.values())}", fix, is_fault=True)
    return Finding(text, shlex.join([*download, *missing]) if missing else None)


def fault_in(path: Path) -> str | None:
    """The file is opened as a run would open it. Tensors are mapped and not read, so even a large one is quick."""
    try:
        (read_json if path.suffix == ".json" else read_tensors)(path)
    except InputError as error:
        return str(error)
    return None


def check_system() -> Iterator[Finding]:
    for package, use in OPTIONAL.items():
        if find_spec(package) is None:
            yield Finding(f"{package}, for {use}", "Run tools/install.py, or on Linux on Arm build it from its source.")
    for package, use in SOURCE_PACKAGES.items():
        if find_spec(package) is None:
            fix = "Install a C++ compiler and Python's headers, then run tools/install.py again."
            yield Finding(f"{package}, for {use}", fix)
    if sys.platform == "linux":
        for package, library in LIBRARIES.items():
            yield installed(f"{library}, for ns-export", package, loads(library))
    yield installed("ffmpeg, for ns-render", "ffmpeg", shutil.which("ffmpeg") is not None)


def installed(text: str, package: str, is_there: bool) -> Finding:
    return Finding(text) if is_there else Finding(text, f"apt install {package}, or your system's equivalent", True)


def loads(library: str) -> bool:
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False


CHECKS = {
    "Device": check_device,
    "Rendering": check_rendering,
    "Weights (missing ones download on first use; fetch them now to work offline)": check_weights,
    "System": check_system,
}
