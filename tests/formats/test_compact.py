from dataclasses import replace

import pytest
import torch
from gaussforge import GaussForge
from hypothesis import given, settings
from scipy.spatial import KDTree

from macsplat_ns.errors import InputError
from macsplat_ns.formats.compact import write_sog, write_spz
from macsplat_ns.formats.ply import read_ply
from tests.strategies import splats
from tests.viewer.results import needles


@pytest.mark.parametrize(("suffix", "write"), [("spz", write_spz), ("sog", write_sog)])
@settings(max_examples=12)
@given(splats())
def test_gaussians_survive_in_any_unit(tmp_path_factory, suffix, write, gaussians):
    write(path := tmp_path_factory.mktemp("compact") / "splat", gaussians)
    path.write_bytes(GaussForge().convert(path.read_bytes(), suffix, "ply")["data"])
    back = read_ply(path)
    distances, order = KDTree(back.means).query(gaussians.means)
    assert len(back.means) == len(order) and distances.max() < 5e-4 * gaussians.means.abs().max()
    back = back[torch.from_numpy(order)]
    torch.testing.assert_close(back.scales, gaussians.scales, atol=0, rtol=0.1)
    torch.testing.assert_close(back.opacities, gaussians.opacities, atol=0.01, rtol=0)
    torch.testing.assert_close(back.sh[:, 0], gaussians.sh[:, 0], atol=0.05, rtol=0)
    assert (back.quats * gaussians.quats).sum(1).abs().min() > 0.999


def round_trip_spz(gaussians, directory):
    path = directory / "splat.spz"
    write_spz(path, gaussians)
    path.write_bytes(GaussForge().convert(path.read_bytes(), "spz", "ply")["data"])
    return read_ply(path)


@pytest.mark.parametrize(("position", "scale"), [(1e7, 0.1), (1e7, 1e5), (-1e30, 0.1), (0.5, 1e9)])
def test_spz_outlier_does_not_affect_other_gaussians(tmp_path, caplog, position, scale):
    gaussians = needles(200, degree=0)
    gaussians.means[0, 0] = position
    gaussians.scales[0] = scale
    decoded = round_trip_spz(gaussians, tmp_path)
    if abs(position) > 1:
        gaussians.means[0] *= decoded.means[0].norm() / gaussians.means[0].double().norm()
        assert decoded.means[0].tolist() == pytest.approx(gaussians.means[0].tolist(), abs=1)  # the same direction
        assert decoded.means[0].norm() > 1e4
    torch.testing.assert_close(decoded.means[1:], gaussians.means[1:], atol=0.005, rtol=0)
    torch.testing.assert_close(decoded.scales[1:], gaussians.scales[1:], atol=0, rtol=0.04)
    (message,) = caplog.messages
    assert "splat.spz: 1 of 200 Gaussians" in message


def test_spz_distant_background_keeps_its_angular_size(tmp_path):
    gaussians = needles(200, degree=0)
    gaussians.means[:60] = 1e8 * torch.nn.functional.normalize(gaussians.means[:60])
    gaussians.scales[:60] = 1e5
    decoded = round_trip_spz(gaussians, tmp_path)
    angular_sizes = decoded.scales[:60, 0] / decoded.means[:60].norm(dim=1)
    assert angular_sizes.tolist() == pytest.approx([1e-3] * 60, rel=0.04)
    torch.testing.assert_close(decoded.means[60:], gaussians.means[60:], atol=0.005, rtol=0)


@pytest.mark.parametrize(("unit", "expected_factor"), [(1000, 0.1), (1e7, 1e-5), (1e-4, 100), (1, 1)])
def test_spz_rescales_a_scene_whose_scales_do_not_fit(tmp_path, caplog, unit, expected_factor):
    gaussians = needles(200, degree=0, unit=unit)
    gaussians.scales[:] = gaussians.scales[:, :1].clone()
    gaussians.scales[:10] = 2.0 * unit
    decoded = round_trip_spz(gaussians, tmp_path)
    torch.testing.assert_close(decoded.scales / expected_factor, gaussians.scales, atol=0, rtol=0.04)
    torch.testing.assert_close(decoded.means / expected_factor, gaussians.means, atol=1e-5 * unit, rtol=0)
    expected_warnings = [] if expected_factor == 1 else [f"splat.spz is scaled by {expected_factor:g}"]
    assert [message.split(",")[0] for message in caplog.messages] == expected_warnings


@pytest.mark.parametrize("write", [write_spz, write_sog])
def test_splat_without_finite_gaussians_is_refused(tmp_path, write):
    gaussians = replace(needles(5), scales=torch.full((5, 3), torch.inf))
    with pytest.raises(InputError, match="splat: every Gaussian has a NaN or infinite value"):
        write(tmp_path / "splat", gaussians)
