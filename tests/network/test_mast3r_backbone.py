from dataclasses import replace

import pytest
import roma
import torch
import torch.nn.functional as F

from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera, pinhole
from macsplat_ns.geometry.views import View
from macsplat_ns.network.mast3r.backbone import Mast3rBackbone
from macsplat_ns.network.mast3r.loading import load_mast3r
from macsplat_ns.network.mast3r.network import RawNetwork
from tests.recipe import DEVICES, write_splatt3r


class KnownPoints(RawNetwork):
    """Emits the given points in MASt3R's raw form."""

    token_width = 8

    def __init__(self, points_ref):
        super().__init__()
        self.points_ref = points_ref

    def forward(self, images):
        return tuple((torch.zeros(len(image) // 16, image.shape[1] // 16, 8),) * 4 for image in images)

    def raw_points(self, index, hooks):
        points = self.points_ref[index]
        return F.pad(F.normalize(points, dim=-1) * points.norm(dim=-1, keepdim=True).log1p(), (0, 1))

    def raw_descriptors(self, index, hooks):
        raise NotImplementedError


def random_view(size=(32, 48), focal=40.0):
    """With a camera in an arbitrary place, which the backbone must not read."""
    world_from_camera = torch.eye(4)
    world_from_camera[:3, :3], world_from_camera[:3, 3] = roma.random_rotmat(), torch.randn(3)
    camera = Camera(world_from_camera, pinhole(focal, focal, size[1] / 2 + 1, size[0] / 2), size)
    return View(torch.rand(*size, 3), camera, torch.ones(size, dtype=torch.bool))


@pytest.fixture
def tiny(tmp_path):
    return load_mast3r(str(write_splatt3r(tmp_path / "tiny.ckpt")), 0, fresh_head=False)


def test_cameras_come_from_the_points_and_the_given_intrinsics():
    views = random_view(), random_view((48, 32), focal=55.0)
    cameras_ref = replace(views[0].camera, world_from_camera=torch.eye(4)), random_view((48, 32), focal=55.0).camera
    points_ref = [camera.unproject(2 + torch.rand(camera.size)) for camera in cameras_ref]
    views[1].valid[:30] = False
    points_ref[1][:30] += 1  # a majority that agrees on a wrong camera
    for geometry, camera in zip(Mast3rBackbone(KnownPoints(points_ref))(views), cameras_ref, strict=True):
        torch.testing.assert_close(geometry.camera_ref.world_from_camera, camera.world_from_camera, atol=1e-3, rtol=0)
        assert torch.equal(geometry.camera_ref.intrinsics, camera.intrinsics)
        assert geometry.camera_ref.size == camera.size


def test_noise_gives_a_finite_camera_with_a_baseline(tiny):
    camera = tiny[0]((random_view((64, 64)), random_view((64, 64))))[1].camera_ref
    assert camera.world_from_camera.isfinite().all()
    assert camera.position.norm() > 0


def test_gradients_reach_the_last_tokens_and_every_weight_of_the_decoder(tiny):
    backbone, decoder = tiny
    for index, geometry in enumerate(backbone((random_view(), random_view()))):
        tokens = geometry.features[-1].clone().requires_grad_()
        fused = replace(geometry, features=(*geometry.features[:-1], tokens))
        (from_descriptors,) = torch.autograd.grad(backbone.describe(index, fused).vectors.sum(), tokens)
        decoder(index, fused).offsets.sum().backward()
        assert from_descriptors.any()
        assert tokens.grad.any()
    assert all(parameter.grad.any() for parameter in decoder.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_leaves_the_outputs_in_float32_and_close(tiny, device):
    backbone, decoder = (module.to(device) for module in tiny)
    views = random_view().to(device), random_view().to(device)
    exact = backbone(views)[1]
    with torch.autocast(device, torch.bfloat16):
        rough = backbone(views)[1]
        outputs = rough.points_ref, backbone.describe(1, rough).vectors, decoder(1, rough).log_scales
    assert {output.dtype for output in (*outputs, *rough.features)} == {torch.float32}
    assert 0 < (rough.points_ref - exact.points_ref).norm() < 0.1 * exact.points_ref.norm()


def test_a_size_that_patches_do_not_tile_is_refused(tiny):
    with pytest.raises(InputError, match="multiples of 16, not 50 x 32"):
        tiny[0]((random_view(), random_view((32, 50))))


@pytest.mark.gpu
def test_tf32_moves_the_points_by_under_a_percent_and_is_left_off(tiny):
    backbone, views = tiny[0], (random_view((64, 64)), random_view((64, 64)))
    exact = backbone(views)[0].points_ref
    fast = backbone.cuda()(tuple(view.to("cuda") for view in views))[0].points_ref.cpu()
    assert (fast - exact).abs().max() < 0.01 * exact.abs().max()
    assert not torch.backends.cuda.matmul.allow_tf32
