"""Cameras, changes of frame and Gaussians, for property tests."""

import math

import roma
import torch
from hypothesis import strategies as st

from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.transforms import Similarity


def vectors(reach):
    return st.tuples(*[st.floats(-reach, reach, width=32)] * 3).map(torch.tensor)


half_turns = st.sampled_from(list(math.pi * torch.eye(3)))  # where conversions between forms of rotation go wrong
rotations = (vectors(4) | half_turns).map(roma.rotvec_to_rotmat)
similarities = st.builds(Similarity, rotations, vectors(4), st.floats(0.25, 4))


@st.composite
def cameras(draw):
    """With unequal focal lengths and an off-centre principal point."""
    height, width = draw(st.integers(8, 40)), draw(st.integers(8, 40))
    fx, fy = (draw(st.floats(0.5, 3)) * max(height, width) for _ in range(2))
    cx, cy = (draw(st.floats(0.25, 0.75)) * side for side in (width, height))
    world_from_camera = roma.Rigid(draw(rotations), draw(vectors(4))).to_homogeneous()
    return Camera(world_from_camera, pinhole(fx, fy, cx, cy), (height, width))


@st.composite
def splats(draw):
    """Of any SH degree, in any unit from kilometres to millimetres."""
    count, degree, unit = draw(st.integers(1, 40)), draw(st.integers(0, 3)), 10 ** draw(st.floats(-2, 3))
    random = torch.Generator().manual_seed(draw(st.integers(0, 1000)))

    def normal(*shape):
        return torch.randn(count, *shape, generator=random)

    quats = torch.nn.functional.normalize(normal(4))
    colours = 0.2 * normal((degree + 1) ** 2, 3)
    return Gaussians(unit * normal(3), 0.1 * unit * (normal(3) / 2).exp(), quats, normal().sigmoid(), colours)
