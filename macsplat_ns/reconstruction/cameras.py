"""Each photo's camera: found and refined, or given and checked against the photos."""

from collections.abc import Sequence
from dataclasses import replace

from macsplat_ns.geometry.views import View
from macsplat_ns.progress import in_parallel
from macsplat_ns.reconstruction.capture import Photo
from macsplat_ns.reconstruction.given_cameras import check_cameras
from macsplat_ns.reconstruction.network_prior import NetworkPrior
from macsplat_ns.sfm.features import Features, detect
from macsplat_ns.sfm.graph import SparseModel, keep_given_cameras
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.incremental import estimate_cameras
from macsplat_ns.sfm.lenses import with_guessed_lenses
from macsplat_ns.sfm.pairing import match_candidates
from macsplat_ns.sfm.point_maps import PairPoints, cameras_from_point_maps
from macsplat_ns.sfm.refinement import carried, refine_estimated, refine_given

POINT_MAPS_UP_TO = 30  # photos. Among more, features overlap enough, and cost far less than a pass for each.
FEATURE_PIXELS = 640 * 480
DETAIL_PIXELS = 1280 * 960  # finer patches are no longer what limits the cameras


def find_cameras(
    photos: Sequence[Photo], is_posed: bool, prior: NetworkPrior, pixels: int
) -> tuple[dict[int, Photo], SparseModel]:
    """The photos that could be placed, with the cameras that fit them best, from views of up to this many pixels."""
    network = prior.network
    images = [SfmImage(prior.load_view(photo), photo.name, photo.calibration) for photo in photos]

    def view(index: int, limit: int = DETAIL_PIXELS) -> View:
        size, small = photos[index].size_within(min(pixels, limit)), images[index].view
        return photos[index].view(size) if max(size) > max(small.camera.size) else small

    def fine_features(index: int) -> Features:
        larger = view(index, FEATURE_PIXELS)
        return detect(larger).carried(larger.camera, images[index].view.camera)

    def predict_points(first: int, second: int) -> PairPoints:
        return prior.predict_pair({index: images[index].view for index in (first, second)}, (first, second)).points

    if is_posed:
        features = list(in_parallel(lambda image: image.features, images, "Finding features"))
        matches = match_candidates(features, [image.view.camera for image in images])
        graph = keep_given_cameras(images, matches, check_cameras(photos, images, matches, network.backbone))
        cameras = refine_given(images, view, graph)
        return {index: photos[index].posed(cameras[index].world_from_camera) for index in graph.cameras}, graph
    matches = match_candidates(list(in_parallel(fine_features, range(len(images)), "Finding features")))
    images = with_guessed_lenses(images, matches)
    is_distorted = any(image.lens_guess is not None for image in images)
    if network.backbone.needs_poses or is_distorted or len(images) > POINT_MAPS_UP_TO:
        graph = estimate_cameras(images, matches)
    else:
        graph = cameras_from_point_maps(images, predict_points, matches)

    placed = {}
    for index, (camera, lens) in refine_estimated(images, view, graph).items():
        frame, small = photos[index].frame, images[index].view.camera
        placed[index] = replace(
            photos[index], frame=replace(frame, camera=carried(camera, small, frame.camera), lens=lens)
        )
        corner = float((small.principal_point / small.focal).norm())
        if lens.fisheye or abs(lens.k1) * corner**3 * float(small.focal[0]) > 1:  # in the network's pixels
            prior.pairs.clear()  # it saw the photo with its distortion
    return placed, graph
