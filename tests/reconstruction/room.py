"""Photos of one generated room, with their true cameras and depth."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

import macsplat_ns
from macsplat_ns.data.rooms.furnishing import furnish_room
from macsplat_ns.data.rooms.kernels import cast_rays
from macsplat_ns.data.rooms.photography import walk_cameras
from macsplat_ns.evaluation.metrics import psnr
from macsplat_ns.geometry.solvers import solve_camera
from macsplat_ns.geometry.views import View
from macsplat_ns.geometry.visibility import sees

SIZE = (384, 512)
SKY_DEPTH = 30.0


@cache
def photograph(index, size=SIZE, wall_height=None):
    """Above `wall_height` there is plain sky."""
    camera = walk_cameras(np.random.default_rng(0), 9, size)[index]
    solids = furnish_room(np.random.default_rng(0))
    colour, depth = cast_rays(solids, camera.world_from_camera.double().numpy(), float(camera.focal[0]), *size)
    view = View(torch.tensor(colour).float().clamp(0, 1), camera, torch.ones(size).bool(), torch.tensor(depth).float())
    if wall_height is None:
        return view
    is_sky = camera.unproject(view.depth)[..., 2] > wall_height
    image = view.image.where(~is_sky[..., None], torch.tensor([0.55, 0.7, 0.95]))
    return replace(view, image=image, depth=view.depth.where(~is_sky, SKY_DEPTH))


def held_out_psnr(scene, targets, views):
    """Over what some photo shows."""
    scores = []
    for target in targets:
        points = target.camera.unproject(target.depth)
        seen = torch.stack([sees(view.camera, view.depth, points) for view in views]).any(0)
        camera = target.camera if scene.units == "given" else camera_in(scene, target, views)
        scores.append(psnr(scene.render(camera).colour.clamp(0, 1), target.image, seen))
    return float(np.mean(scores))


def camera_in(scene, target, views):
    """The target's camera in the scene's frame, from the points that the scene's cameras triangulate."""
    points, normal, moment, count = target.camera.unproject(target.depth), 0, 0, 0
    for view, camera in zip(views, scene.cameras, strict=True):
        (pixels, depth), seen = view.camera.project(points), sees(view.camera, view.depth, points)
        rays = torch.dstack([(pixels - camera.principal_point) / camera.focal, torch.ones_like(depth)])
        rays = torch.nn.functional.normalize(rays @ camera.rotation.T, dim=-1).double()
        across = (torch.eye(3) - rays[..., None] * rays[..., None, :]) * seen[..., None, None]
        normal, moment, count = normal + across, moment + across @ camera.position.double(), count + seen
    found = torch.linalg.solve(normal + 1e-12 * torch.eye(3), moment).float()
    return solve_camera(found, ((count >= 2) & (target.depth < SKY_DEPTH)).float(), scene.cameras[0].intrinsics)


def reconstructed(views, model, is_posed=True, **options):
    cameras = [view.camera for view in views] if is_posed else None
    return macsplat_ns.reconstruct([view.image for view in views], cameras=cameras, model=model, **options)
