"""Our cameras and renderings as nerfstudio's viewer needs them."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.scene_box import SceneBox
from nerfstudio.viewer import viewer
from torch import Tensor
from viser import ClientHandle

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.plugin.cameras import to_nerfstudio
from macsplat_ns.render.renderer import Rendering

LOOPBACK = "127.0.0.1"  # the viewer shows the photos, and has no login
UNUSED_BOX = SceneBox(torch.tensor([[-1.0] * 3, [1.0] * 3]))
# In the browser's units. Scrolling stops at 200 from the target, and the keys have a fixed speed.
NEAREST_SUBJECT, USUAL_SUBJECT, FARTHEST_SUBJECT = 2, 15, 50


class BrowserScale:
    """The browser's units in one of the scene's, which nerfstudio fixes at 10. Make it before the viewer."""

    def __init__(self) -> None:
        # The viewer's parts each keep this constant, so only a change in place reaches them all.
        self.ratio = np.array(10.0)
        viewer.VISER_NERFSTUDIO_SCALE_RATIO = self.ratio  # pyright: ignore[reportAttributeAccessIssue]

    def fit(self, distance: float) -> None:
        """Only when it must, because the Render tab holds its keyframes in the browser's units."""
        if distance > 0 and not NEAREST_SUBJECT <= distance * self.ratio <= FARTHEST_SUBJECT:
            self.ratio[...] = USUAL_SUBJECT / distance


def as_parsed(photos: Sequence[Path], cameras: Sequence[Camera]) -> DataparserOutputs:
    return DataparserOutputs(list(photos), to_nerfstudio(cameras), scene_box=UNUSED_BOX)


def as_outputs(rendering: Rendering) -> dict[str, Tensor]:
    # The viewer hides whatever lies behind this depth, so empty pixels must be far, not 0.
    depth = rendering.depth.where(rendering.alpha > 0, rendering.depth.max())
    return {"rgb": rendering.colour.clamp(0, 1), "depth": depth[..., None], "accumulation": rendering.alpha[..., None]}


def subject_distance(rendering: Rendering) -> float:
    return float(rendering.depth[rendering.alpha >= rendering.alpha.median()].median())


def look_from(client: ClientHandle, camera: Camera, distance: float) -> None:
    """Show a little more than the camera does, and orbit about the point at that distance."""
    _, down, forward, position = camera.world_from_camera[:3].numpy().T
    with client.atomic():
        client.camera.up_direction = -down
        client.camera.position = viewer.VISER_NERFSTUDIO_SCALE_RATIO * position
        client.camera.look_at = viewer.VISER_NERFSTUDIO_SCALE_RATIO * (position + distance * forward)
        client.camera.fov = 2 * math.atan(0.6 * camera.size[0] / float(camera.focal[1]))
