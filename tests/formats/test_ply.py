import math
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from macsplat_ns.errors import InputError
from macsplat_ns.formats.ply import encode_ply, read_ply, write_ply
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.render.renderer import render
from tests.render.scenes import scatter, tilted_camera
from tests.strategies import splats


def read(path):
    """The header's lines, and one row of values for each vertex."""
    header, body = path.read_bytes().split(b"end_header\n")
    lines = header.decode().splitlines()
    return lines, np.frombuffer(body, "<f4").reshape(-1, len(lines) - 3)


def test_the_layout_is_that_of_3d_gaussian_splatting(tmp_path):
    gaussian = Gaussians(
        means=torch.tensor([[1.0, 2.0, 3.0]], requires_grad=True),
        scales=torch.tensor([[1.0, math.e, math.e**-2]]),
        quats=torch.tensor([[0.8, 0.0, 0.36, 0.48]]),
        opacities=torch.tensor([0.75]),
        sh=torch.tensor([[[10.0, 20, 30], [11, 21, 31], [12, 22, 32], [13, 23, 33]]]),
    )
    expected = {
        "x": 1, "y": 2, "z": 3, "nx": 0, "ny": 0, "nz": 0,
        "f_dc_0": 10, "f_dc_1": 20, "f_dc_2": 30,
        "f_rest_0": 11, "f_rest_1": 12, "f_rest_2": 13,
        "f_rest_3": 21, "f_rest_4": 22, "f_rest_5": 23,
        "f_rest_6": 31, "f_rest_7": 32, "f_rest_8": 33,
        "opacity": 1.0986123,
        "scale_0": 0, "scale_1": 1, "scale_2": -2,
        "rot_0": 0.8, "rot_1": 0, "rot_2": 0.36, "rot_3": 0.48,
    }  # fmt: skip
    write_ply(tmp_path / "splat.ply", gaussian)
    header, values = read(tmp_path / "splat.ply")
    assert header[:3] == ["ply", "format binary_little_endian 1.0", "element vertex 1"]
    assert header[3:] == [f"property float {name}" for name in expected]
    np.testing.assert_allclose(values, [list(expected.values())], atol=1e-6)


def test_extremes_are_kept_and_non_finite_gaussians_are_not(tmp_path):
    gaussians = scatter(tilted_camera(), count=5)
    gaussians.opacities[:2] = torch.tensor([0.0, 1.0])
    gaussians.scales[2] = 0
    gaussians.means[3, 1] = torch.nan
    gaussians.sh[4, 0, 2] = torch.inf
    write_ply(tmp_path / "splat.ply", gaussians)
    header, values = read(tmp_path / "splat.ply")
    assert "element vertex 3" in header and values.shape == (3, 17)
    assert np.isfinite(values).all()
    assert values[0, 9] < -10 and values[1, 9] > 10 and (values[2, 10:13] < -20).all()


def test_no_gaussians_make_an_empty_file(tmp_path):
    write_ply(tmp_path / "splat.ply", scatter(tilted_camera(), count=0, degree=1))
    header, values = read(tmp_path / "splat.ply")
    assert "element vertex 0" in header and values.shape == (0, 26)


@pytest.mark.parametrize("degree", [0, 3])
def test_an_independent_renderer_sees_what_we_see(degree, test_data, tmp_path):
    independent = runpy.run_path(str(test_data / "bench" / "splat.py"))
    camera, background = tilted_camera((96, 96)), torch.tensor([0.2, 0.5, 0.9])
    gaussians = scatter(camera, count=400, degree=degree, sigma=(0.5, 1.0))
    gaussians = replace(gaussians, scales=gaussians.scales * torch.tensor([12.0, 2.0, 0.5]))
    write_ply(tmp_path / "splat.ply", gaussians)

    ply = independent["read_ply"](tmp_path / "splat.ply")
    theirs = independent["render"](
        ply, camera.world_from_camera.numpy(), camera.intrinsics.numpy(), 96, background.numpy()
    )
    ours = render(gaussians, camera, background).colour.clamp(0, 1).numpy()
    assert ours.std((0, 1)).min() > 0.1
    assert -10 * np.log10(np.mean((ours - theirs) ** 2)) > 40


@given(splats())
def test_what_is_written_is_read_back(tmp_path_factory, gaussians):
    write_ply(path := tmp_path_factory.mktemp("ply") / "splat.ply", gaussians)
    torch.testing.assert_close(read_ply(path).tensors(), gaussians.tensors(), atol=1e-6, rtol=1e-5)


@given(splats(), st.integers(0, 600), st.binary(max_size=8), st.booleans())
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path_factory, gaussians, place, junk, cut):
    data, path = encode_ply(gaussians), tmp_path_factory.mktemp("ply") / "splat.ply"
    path.write_bytes(data[:place] + junk + (b"" if cut else data[place + len(junk) :]))
    try:
        assert read_ply(path).means.shape[1] == 3
    except InputError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-10], "is damaged"),
        (lambda data: data.replace(b"opacity", b"other"), "is damaged"),
        (lambda data: data.replace(b"vertex 20", b"vertex 10000001"), "the limit is 10,000,000"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(spoil, message, tmp_path):
    write_ply(path := tmp_path / "splat.ply", scatter(tilted_camera(), count=20))
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        read_ply(path)
