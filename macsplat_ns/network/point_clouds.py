"""The paper's simplest baselines: MASt3R's or DUSt3R's points, each in the colour of its pixel."""

import torch

from macsplat_ns.network.backbone import GaussianDecoder, RawGaussians, ViewGeometry
from macsplat_ns.network.mac_splat import MacSplat
from macsplat_ns.network.mast3r.loading import load_points_only
from macsplat_ns.network.settings import POINT_CLOUDS, NetworkSettings, PointCloud

RADIUS = 0.3  # pixel widths; behind the renderer's own blur, wider ones only cost the baseline sharpness
OPACITY_LOGIT = 8.0


class PointDecoder(GaussianDecoder):
    """Opaque balls, each as wide as the pixel that it came from."""

    def forward(self, index: int, geometry: ViewGeometry) -> RawGaussians:
        camera, zeros = geometry.camera_ref, torch.zeros_like(geometry.points_ref)
        width = camera.project(geometry.points_ref)[1].abs().clamp_min(1e-8) / camera.focal.mean()
        return RawGaussians(
            offsets=zeros,
            log_scales=zeros + (RADIUS * width).log()[..., None],
            quats=zeros.new_tensor([1, 0, 0, 0]).expand(*width.shape, 4),
            sh_residual=zeros[:, :, None],
            opacity_logits=torch.full_like(width, OPACITY_LOGIT),
        )


def build_point_cloud(name: PointCloud, weights: str | None) -> MacSplat:
    source = weights or POINT_CLOUDS[name]
    settings = NetworkSettings(weights=source, fusion=False)
    backbone = load_points_only(source, is_metric=name == "mast3r")
    return MacSplat(settings, backbone, PointDecoder(), None)
