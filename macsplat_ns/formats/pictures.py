"""Tensors as pictures."""

import base64
import io

import cv2
from jaxtyping import Float
from PIL import Image
from torch import Tensor


def to_picture(image: Float[Tensor, "height width 3"]) -> Image.Image:
    return Image.fromarray((255 * image.detach().clamp(0, 1)).round().byte().cpu().numpy())


def depth_picture(depth: Float[Tensor, "height width"]) -> Image.Image:
    """Blue is near and red is far, as in nerfstudio's viewer. Black is where the depth is 0."""
    depth = depth.cpu()
    known, nearness = depth > 0, 1 / depth.clamp_min(1e-8)
    far, near = nearness[known].quantile(nearness.new_tensor([0.02, 0.98])) if known.any() else (0, 1)
    shade = 0.9 - 0.8 * ((nearness - far) / (near - far + 1e-8)).clamp(0, 1)
    colours = cv2.applyColorMap((255 * shade).byte().numpy(), cv2.COLORMAP_TURBO)[..., ::-1]
    return Image.fromarray(colours * known[..., None].numpy())


def data_address(picture: Image.Image) -> str:
    """For a page that holds its own pictures."""
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
