import pytest
import roma
import torch

from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera, baseline, pinhole
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.geometry.views import View
from macsplat_ns.sfm.point_maps import PairPoints, cameras_from_point_maps
from tests.sfm.cameras import unposed, worst_errors


class TruePoints:
    """Each pair has its own scale, 1% noise and a share of outliers. Strangers match nothing."""

    def __init__(self, views, outliers=0.2, strangers=()):
        self.views, self.outliers, self.strangers, self.passes = views, outliers, set(strangers), []

    def __call__(self, *pair):
        self.passes.append(pair)
        ref_from_world = Similarity.into_camera(self.views[pair[0]].camera, 1 + 0.2 * (-1) ** len(self.passes))
        maps = []
        for view in (self.views[index] for index in pair):
            points = ref_from_world.points(view.camera.unproject(view.depth))
            points = points + 0.01 * points.norm(dim=-1, keepdim=True) * torch.randn_like(points)
            maps.append(points.where(torch.rand(*view.camera.size, 1) >= self.outliers, 3 * torch.randn_like(points)))
        confidence = tuple(torch.full(points.shape[:2], 0.02) for points in maps)  # as on a distant or dim scene
        return PairPoints(tuple(maps), confidence, 0 if self.strangers & {*pair} else 500)


def arc_of_views(count):
    """Landscape and portrait, each with its own zoom, in front of rolling surfaces."""
    views = []
    for index in range(count):
        size, focal = [(384, 512), (512, 384)][index % 2], 400.0 + 65 * index
        rotation = roma.rotvec_to_rotmat(torch.tensor([0.05 * (-1) ** index, 0.3 * index, 0.03]))
        world_from_camera = roma.Rigid(rotation, -3 * rotation[:, 2]).to_homogeneous()
        camera = Camera(world_from_camera, pinhole(focal, focal, size[1] / 2, size[0] / 2), size)
        depth = 3 + 0.8 * (9 * camera.rays()[..., 0]).sin() * (7 * camera.rays()[..., 1]).cos()
        views.append(View(torch.full((*size, 3), index / 10), camera, torch.ones(size, dtype=torch.bool), depth))
    return views


@pytest.mark.parametrize(("count", "calibration"), [(2, "unknown"), (2, "exif"), (6, "unknown")])
def test_noise_and_outliers_leave_the_cameras_true(count, calibration):
    views = arc_of_views(count)
    graph = cameras_from_point_maps(unposed(views, calibration, focal_error=1.04), TruePoints(views))
    rotation, position, focal = worst_errors(graph, views)

    assert len(graph.cameras) == count and graph.units == "metres"
    assert rotation < 0.3 and position < 0.01 and focal < 0.01


def test_no_pair_runs_twice_and_the_cameras_have_the_pairs_mean_scale():
    views = arc_of_views(5)
    graph = cameras_from_point_maps(unposed(views, "exact"), raw := TruePoints(views, outliers=0))
    metre = baseline(graph.cameras[0], graph.cameras[4]) / baseline(views[0].camera, views[4].camera)
    assert metre == pytest.approx((0.8 * 1.2) ** 0.5, rel=0.01)
    assert len(raw.passes) == 4 and len(graph.pairs) == 3


def test_a_photo_that_the_network_doubts_is_named():
    views = arc_of_views(4)
    raw = TruePoints(views, strangers=[0])
    graph = cameras_from_point_maps(unposed(views), raw)
    assert list(graph.unplaced) == [0] and list(graph.cameras) == [1, 2, 3]
    assert worst_errors(graph, views)[0] < 0.3
    with pytest.raises(InputError, match=r"no surface in common between 0\.jpg and 1\.jpg"):
        cameras_from_point_maps(unposed(views[:2]), raw)


def test_points_of_pure_noise_still_give_finite_cameras():
    views = arc_of_views(3)
    graph = cameras_from_point_maps(unposed(views, "unknown"), TruePoints(views, outliers=1))
    assert all(c.world_from_camera.isfinite().all() and c.focal.isfinite().all() for c in graph.cameras.values())
