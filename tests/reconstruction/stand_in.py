"""A stand-in for MASt3R and Splatt3R that knows the generated room, with or without the real ones' faults."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from macsplat_ns.geometry.maps import resize
from macsplat_ns.network.backbone import GaussianDecoder, RawGaussians
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.mast3r.backbone import Mast3rBackbone
from macsplat_ns.network.mast3r.network import RawNetwork
from macsplat_ns.network.settings import METHODS
from tests.reconstruction.room import SKY_DEPTH


class KnownPoints(RawNetwork):
    """The faults: a focal length 10% off, a smooth bend of 3%, a wrong scale, and sky that floats in the room."""

    token_width = 8

    def __init__(self, views, has_faults, match_weight=2.0):
        super().__init__()
        self.views, self.has_faults, self.passes = views, has_faults, []
        self.log_confidence = math.log(match_weight) / 2
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, images):
        def likeness(view, image):
            return -(resize(view.image, (12, 16), "area") - resize(image, (12, 16), "area")).abs().sum()

        self.size = tuple(images[0].shape[:2])
        self.passes.append([max(range(len(self.views)), key=lambda i: likeness(self.views[i], x)) for x in images])
        return tuple((image.new_zeros(len(image) // 16, image.shape[1] // 16, 8),) * 4 for image in images)

    def truth(self, index):
        view = self.views[self.passes[-1][index]]
        depth = F.interpolate(view.depth[None, None], self.size, mode="nearest-exact")[0, 0]
        return view.camera.resized(self.size), depth, depth == SKY_DEPTH

    def raw_points(self, index, hooks):
        camera, depth, is_sky = self.truth(index)
        if self.has_faults:
            random = torch.Generator().manual_seed(2 * len(self.passes) + index)
            bend = resize(torch.randn(3, 3, 1, generator=random), self.size)[..., 0]
            depth = (0.03 * bend / bend.square().mean().sqrt()).exp() * depth.where(~is_sky, 0.8 * depth.median())
        points = self.views[self.passes[-1][0]].camera.to_camera_frame(camera.unproject(depth))
        if self.has_faults:
            points = points * torch.tensor([1 / 1.1, 1 / 1.1, 1]) * (1.5 + 0.2 * (len(self.passes) % 2))
        raw = F.normalize(points, dim=-1) * points.norm(dim=-1, keepdim=True).log1p()
        return torch.dstack([raw, torch.where(is_sky, -8.0, 1.0)])

    def raw_descriptors(self, index, hooks):
        camera, depth, is_sky = self.truth(index)
        phases = torch.cat([camera.unproject(depth) * frequency for frequency in (0.3, 1, 3, 8)], -1)
        return torch.dstack([phases.cos(), phases.sin(), torch.where(is_sky, -8.0, self.log_confidence)])


class RoundGaussians(GaussianDecoder):
    def forward(self, index, geometry):
        camera, zeros = geometry.camera_ref, torch.zeros_like(geometry.points_ref)
        widths = camera.project(geometry.points_ref)[1].abs()[..., None] / camera.focal[0]
        quats = F.pad(zeros, (1, 0), value=1.0)
        return RawGaussians(zeros, zeros + (0.6 * widths).log(), quats, zeros[..., None, :], zeros[..., 0] + 1)


def stand_in(views, has_faults, image_size=256, match_weight=2.0):
    settings = replace(METHODS["mac-splat"], image_size=image_size, fusion=False)
    return MacSplat(
        settings, Mast3rBackbone(KnownPoints(views, has_faults, match_weight)), RoundGaussians(), None
    ).eval()
