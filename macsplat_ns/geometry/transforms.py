"""Changes of frame."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from scipy.spatial.transform import Rotation
from torch import Tensor

from macsplat_ns.geometry.cameras import Camera
from macsplat_ns.geometry.gaussians import Gaussians, rotate_sh


@dataclass(frozen=True)
class Similarity:
    """x -> scale * rotation @ x + translation. Name one by its frames, destination first: `ref_from_world`."""

    rotation: Float[Tensor, "3 3"]
    translation: Float[Tensor, "3"]
    scale: float = 1.0

    @staticmethod
    def into_camera(camera: Camera, scale: float = 1.0) -> "Similarity":
        """From the camera's world to the camera's own frame, with lengths multiplied by `scale`."""
        return Similarity(camera.rotation.T, -scale * camera.position @ camera.rotation, scale)

    def inverse(self) -> "Similarity":
        return Similarity(self.rotation.T, -self.translation @ self.rotation / self.scale, 1 / self.scale)

    def points(self, points: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
        return self.scale * points @ self.rotation.T + self.translation

    def camera(self, camera: Camera) -> Camera:
        moved = camera.world_from_camera.clone()
        moved[:3, :3], moved[:3, 3] = self.rotation @ camera.rotation, self.points(camera.position)
        return replace(camera, world_from_camera=moved)

    def gaussians(self, gaussians: Gaussians) -> Gaussians:
        return Gaussians(
            means=self.points(gaussians.means),
            scales=self.scale * gaussians.scales,
            quats=rotate_quats(gaussians.quats, self.rotation),
            opacities=gaussians.opacities,
            sh=rotate_sh(gaussians.sh, self.rotation),
        )


def rotate_quats(quats: Float[Tensor, "*batch 4"], new_from_old: Float[Tensor, "3 3"]) -> Float[Tensor, "*batch 4"]:
    """Apply one rotation after each of the wxyz quaternions."""
    x, y, z, w = Rotation.from_matrix(new_from_old.numpy(force=True)).as_quat().tolist()
    left_product = quats.new_tensor([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
    return quats @ left_product.T


def rotation_by(turn: Float[Tensor, "3"]) -> Float[Tensor, "3 3"]:
    """The matrix of a rotation vector, by Rodrigues' formula in a form whose gradient holds at 0."""
    identity, half_turns = torch.eye(3).to(turn), turn.norm() / torch.pi
    cross = torch.linalg.cross(identity, turn[None])
    return identity + half_turns.sinc() * cross + (half_turns / 2).sinc().square() / 2 * cross @ cross
