"""MAC-Splat: 3D Gaussian splats from two or a few photos. docs/api.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from macsplat_ns.errors import InputError

if TYPE_CHECKING:
    from macsplat_ns.geometry.cameras import Camera
    from macsplat_ns.geometry.gaussians import Gaussians
    from macsplat_ns.network.opening import open_network
    from macsplat_ns.reconstruction.continuation import refine
    from macsplat_ns.reconstruction.result import OptimizationInterrupted, Reconstruction, load
    from macsplat_ns.reconstruction.steps import reconstruct

__all__ = [
    "Camera",
    "Gaussians",
    "InputError",
    "OptimizationInterrupted",
    "Reconstruction",
    "load",
    "open_network",
    "reconstruct",
    "refine",
]

# Imported on first use, because torch takes seconds and every nerfstudio command imports this package.
_MODULES = {
    "Camera": "geometry.cameras",
    "Gaussians": "geometry.gaussians",
    "OptimizationInterrupted": "reconstruction.result",
    "refine": "reconstruction.continuation",
    "Reconstruction": "reconstruction.result",
    "load": "reconstruction.result",
    "open_network": "network.opening",
    "reconstruct": "reconstruction.steps",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
