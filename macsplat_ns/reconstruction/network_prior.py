"""The method's network as a depth prior: it runs on a few pairs, and each view keeps its most confident regions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from macsplat_ns.depth.depth_map import DepthMap
from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians
from macsplat_ns.geometry.maps import resize
from macsplat_ns.geometry.solvers import solve_camera
from macsplat_ns.geometry.transforms import Similarity
from macsplat_ns.geometry.views import Pair, View, as_pair
from macsplat_ns.network.backbone import ViewGeometry
from macsplat_ns.network.mac_splat import MacSplat, baseline_ratio
from macsplat_ns.objective.correspondence_filtering import filter_correspondences
from macsplat_ns.objective.settings import ObjectiveSettings
from macsplat_ns.progress import track
from macsplat_ns.reconstruction.capture import Photo
from macsplat_ns.sfm.graph import SparseModel
from macsplat_ns.sfm.point_maps import PairPoints

REGION_COUNT = 8  # along a side. Choosing a pair for each pixel would interleave surfaces that differ a little.


@dataclass(frozen=True)
class PairPrediction:
    """On the CPU, in the frame of its first camera and at the network's scale."""

    maps: Pair[Gaussians]
    geometry: Pair[ViewGeometry]
    """Without its features."""
    match_count: int
    """Of the matches that are confident enough to show overlap, and 0 unless they were requested."""

    @property
    def points(self) -> PairPoints:
        first, second = self.geometry
        return PairPoints(
            (first.points_ref, second.points_ref), (first.confidence, second.confidence), self.match_count
        )


@dataclass(frozen=True)
class ViewPrediction:
    gaussians: Gaussians
    """One for each pixel, in the frame of the view's own camera and in the world's units."""
    confidence: Float[Tensor, "height width"]

    def to_depth_map(self, camera: Camera) -> DepthMap:
        return DepthMap.from_depth(camera, self.gaussians.means[..., 2], self.confidence)


class NetworkPrior:
    """It runs the network once on each pair, although both pose estimation and depth prediction may request it."""

    def __init__(self, network: MacSplat) -> None:
        self.network = network
        self.device = next(network.parameters()).device
        self.pairs: dict[Pair[int], PairPrediction] = {}

    def load_view(self, photo: Photo) -> View:
        """Return the photo in the fewest whole patches that hold it at the network's long side."""
        size = photo.frame.camera.size
        patch_size = self.network.backbone.patch_size
        rows, columns = (
            max(2, math.ceil(side * self.network.settings.image_size / max(size) / patch_size)) for side in size
        )
        return photo.view((rows * patch_size, columns * patch_size))

    def predict_depth(self, views: Mapping[int, View], sparse_model: SparseModel) -> dict[int, DepthMap]:
        predictions = self.predict_views(views, sparse_model)
        return {index: prediction.to_depth_map(views[index].camera) for index, prediction in predictions.items()}

    def predict_views(self, views: Mapping[int, View], sparse_model: SparseModel) -> dict[int, ViewPrediction]:
        predictions: dict[int, ViewPrediction] = {}
        for pair in track(sparse_model.pairs, len(sparse_model.pairs), "Predicting depth"):
            prediction = self.predict_pair(views, pair, count_matches=False)
            pair_views = as_pair([views[index] for index in pair])
            for index, candidate in zip(
                pair, split_pair(prediction.maps, prediction.geometry, pair_views), strict=True
            ):
                predictions[index] = (
                    _select_regions(predictions[index], candidate) if index in predictions else candidate
                )
        return dict(sorted(predictions.items()))

    @torch.no_grad()
    def predict_pair(self, views: Mapping[int, View], pair: Pair[int], count_matches: bool = True) -> PairPrediction:
        if pair in self.pairs:
            return self.pairs[pair]
        network = self.network
        pair_views = as_pair([views[index].to(self.device) for index in pair])
        geometry = network.backbone(pair_views)
        fused = [network.fuse(view, each) for view, each in zip(pair_views, geometry, strict=True)]
        maps = [network.gaussians(index, view, fused[index]).to("cpu") for index, view in enumerate(pair_views)]
        match_count = 0
        if count_matches:
            matches = filter_correspondences(network.describe(fused), pair_views, ObjectiveSettings.match_threshold)
            match_count = int((matches.weights > network.backbone.overlap_threshold).sum())
        geometry = [ViewGeometry(g.points_ref.cpu(), g.confidence.cpu(), g.camera_ref.to("cpu"), ()) for g in geometry]
        self.pairs[pair] = PairPrediction(as_pair(maps), as_pair(geometry), match_count)
        return self.pairs[pair]


def split_pair(maps: Pair[Gaussians], geometry: Pair[ViewGeometry], views: Pair[View]) -> list[ViewPrediction]:
    """Move each view's Gaussians onto its own rays, in its own frame and the world's units.

    A backbone that finds its own cameras implies another focal length, pose and scale in each pair.
    """
    geometry = as_pair([_apply_intrinsics(view, each) for view, each in zip(views, geometry, strict=True)])
    scale = 1 / baseline_ratio(geometry, views)
    predictions = []
    for view, gaussians, view_geometry in zip(views, maps, geometry, strict=True):
        camera = view_geometry.camera_ref
        points = view_geometry.points_ref
        means = gaussians.means - points + camera.unproject(camera.project(points)[1])  # the head's offsets stay
        gaussians = Similarity.into_camera(camera, scale).gaussians(replace(gaussians, means=means))
        values = torch.cat([field.reshape(*view.camera.size, -1) for field in gaussians.tensors()], -1)
        is_usable = view.valid & (values.sum(-1) + view_geometry.confidence).isfinite()
        gaussians = replace(gaussians, opacities=gaussians.opacities.where(is_usable, 0))
        predictions.append(ViewPrediction(gaussians, view_geometry.confidence.where(is_usable, 0)))
    return predictions


def _apply_intrinsics(view: View, geometry: ViewGeometry) -> ViewGeometry:
    """Solve for the camera again if the network ran before the view's focal length was known."""
    camera = geometry.camera_ref
    if camera.intrinsics.equal(view.camera.intrinsics):
        return geometry
    if camera.position.any():
        camera = solve_camera(geometry.points_ref, geometry.confidence * view.valid, view.camera.intrinsics)
    return replace(geometry, camera_ref=replace(camera, intrinsics=view.camera.intrinsics))


def _select_regions(first: ViewPrediction, second: ViewPrediction) -> ViewPrediction:
    """Take each region from the more confident of two predictions for one view."""
    advantage = resize((second.confidence - first.confidence)[..., None], (REGION_COUNT, REGION_COUNT), "area")
    height, width = first.confidence.shape
    is_second_better = resize(advantage, (height, width))[..., 0] > 0

    def select_values(first_values: Tensor, second_values: Tensor) -> Tensor:
        mask = is_second_better.view(height, width, *[1] * (first_values.ndim - 2))
        return second_values.where(mask, first_values)

    gaussians = Gaussians(*map(select_values, first.gaussians.tensors(), second.gaussians.tensors()))
    return ViewPrediction(gaussians, select_values(first.confidence, second.confidence))
