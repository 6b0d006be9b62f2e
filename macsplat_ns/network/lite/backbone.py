"""Stereo, presented as the backbone that the method expects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from macsplat_ns.depth.stereo import StereoDepth, estimate_depths, rounded
from macsplat_ns.errors import SampleError
from macsplat_ns.geometry.cameras import baseline
from macsplat_ns.geometry.maps import resize
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.geometry.views import Pair, View
from macsplat_ns.network.backbone import Backbone, Descriptors, ViewGeometry
from macsplat_ns.network.lite.features import CUE_COUNT, DESCRIPTOR_CHANNELS, describe_pixels, raw_descriptors
from macsplat_ns.network.lite.mender import DepthMender
from macsplat_ns.network.memo import Memo, digest
from macsplat_ns.network.settings import MAX_CONTEXT_VIEWS
from macsplat_ns.network.weights.files import require_same_shapes
from macsplat_ns.sfm.graph import MEDIAN_DEPTH

TOKEN_STRIDE = 8
MEMO_MEGABYTES = 512


class StereoBackbone(Backbone):
    """Its features are the cues, the guides, the descriptors' detail, and tokens that average cues and descriptors."""

    max_views = MAX_CONTEXT_VIEWS
    patch_size = 2 * TOKEN_STRIDE
    token_width = DESCRIPTOR_CHANNELS + CUE_COUNT
    is_metric = False

    def __init__(self, depth_noise: float = 0.0) -> None:
        super().__init__()
        self.depth_noise, self.memo = depth_noise, Memo(MEMO_MEGABYTES)
        # The mender is no child module, so that it stays frozen, and on the CPU with stereo.
        self._mend: Callable[[Pair[View], Pair[StereoDepth]], StereoDepth] | None = None
        self._mender_tensors: dict[str, Tensor] = {}

    def mender_tensors(self) -> dict[str, Tensor]:
        return self._mender_tensors

    def load_mender(self, tensors: Mapping[str, Tensor], origin: Path | str) -> None:
        """A head that was trained without a mender goes on getting stereo's depth as it is."""
        self._mend, self._mender_tensors, self.memo = None, dict(tensors), Memo(MEMO_MEGABYTES)
        if tensors:
            mender = DepthMender()
            require_same_shapes(origin, tensors, mender.state_dict())
            mender.load_state_dict(tensors)
            self._mend = mender.mend

    def forward(self, views: Sequence[View]) -> tuple[ViewGeometry, ...]:
        self.check_view_count(len(views))
        if any(baseline(a.camera, b.camera) == 0 for a, b in combinations(views, 2)):
            raise SampleError("Two cameras are in the same place. Stereo needs photos taken from different places.")
        depths = self.measure(views)
        if self.depth_noise:
            depths = [with_depth_noise(*each, self.depth_noise) for each in zip(depths, views, strict=True)]
        views = moved(views, in_baselines(views))
        scale = MEDIAN_DEPTH * float(torch.cat([depth.inverse.flatten() for depth in depths]).median())
        ref_from_first = Similarity(torch.eye(3).to(views[0].image), views[0].image.new_zeros(3), scale)

        def geometry(own: int) -> ViewGeometry:
            other = nearest_other(views, own)
            cues, guides = describe_pixels((views[own], views[other]), (depths[own], depths[other]))
            descriptors = raw_descriptors((views[0], views[1]), views[own], depths[own])
            camera = ref_from_first.camera(views[own].camera)
            grid = camera.size[0] // TOKEN_STRIDE, camera.size[1] // TOKEN_STRIDE
            tokens = resize(torch.cat([descriptors, cues], -1), grid, "area")
            detail = descriptors - resize(tokens[..., :DESCRIPTOR_CHANNELS], camera.size)
            points = camera.unproject(scale / depths[own].inverse)
            return ViewGeometry(points, descriptors[..., -1].exp(), camera, (cues, guides, detail, tokens))

        return tuple(map(geometry, range(len(views))))

    def measure(self, views: Sequence[View]) -> tuple[StereoDepth, ...]:
        """Depths in baselines."""

        def search(views: Sequence[View]) -> tuple[StereoDepth, ...]:
            views = [rounded(view) for view in moved(views, in_baselines(views))]
            depths = estimate_depths(views)
            if self._mend is None:
                return depths
            pairs = ((own, nearest_other(views, own)) for own in range(len(views)))
            return tuple(self._mend((views[a], views[b]), (depths[a], depths[b])) for a, b in pairs)

        return self.memo.recall_for_views(views, search)

    def describe(self, index: int, geometry: ViewGeometry) -> Descriptors:
        *_, detail, tokens = geometry.features
        raw = detail + resize(tokens[..., :DESCRIPTOR_CHANNELS], geometry.camera_ref.size)
        return Descriptors(F.normalize(raw[..., :-1], dim=-1), raw[..., -1].exp())


def with_depth_noise(depth: StereoDepth, view: View, share: float) -> StereoDepth:
    """With a smooth error that, like a learned backbone's, is the same whenever the photo is."""
    random = torch.Generator().manual_seed(int.from_bytes(digest(view.image)[:7]))
    errors = resize(torch.randn(4, 4, 1, generator=random).to(depth.inverse), view.camera.size)[..., 0]
    return depth._replace(inverse=depth.inverse * (share * errors / errors.square().mean().sqrt()).exp())


def nearest_other(views: Sequence[View], own: int) -> int:
    others = (index for index in range(len(views)) if index != own)
    return min(others, key=lambda index: baseline(views[own].camera, views[index].camera))


def in_baselines(views: Sequence[View]) -> Similarity:
    """The unit is the shortest one, whatever the views' order."""
    shortest = min(baseline(a.camera, b.camera) for a, b in combinations(views, 2))
    return Similarity.into_camera(views[0].camera, 1 / shortest)


def moved(views: Sequence[View], new_from_old: Similarity) -> tuple[View, ...]:
    return tuple(replace(view, camera=new_from_old.camera(view.camera), depth=None) for view in views)
