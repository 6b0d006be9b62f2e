"""Pictures of one scored sample, and of its matches."""

import colorsys
from collections.abc import Sequence

import cv2
import torch
from PIL import Image, ImageDraw

from macsplat_ns.evaluation.scoring import Score
from macsplat_ns.formats.pictures import depth_picture, to_picture
from macsplat_ns.geometry.maps import resize
from macsplat_ns.geometry.views import View
from macsplat_ns.objective.correspondence_filtering import Correspondences

BRIGHTEST_ERROR = 0.5

MOST_DRAWN = 150


def comparison(score: Score) -> Image.Image:
    """Side by side: the context photos, the render and the target photo."""
    context = (resize(view.image, score.target.camera.size, "area") for view in score.context)
    return to_picture(torch.cat([*context, score.rendering.colour, score.target.image], 1))


def rendered_depth(score: Score) -> Image.Image:
    return depth_picture(score.rendering.solid_depth)


def error_picture(score: Score) -> Image.Image:
    """On one scale for all samples."""
    error = (score.rendering.colour.clamp(0, 1) - score.target.image).abs().mean(-1) * score.target.valid
    levels = (255 * error / BRIGHTEST_ERROR).clamp_max(255).byte().cpu().numpy()
    return Image.fromarray(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO)[..., ::-1])


def draw_matches(views: Sequence[View], matches: Correspondences) -> Image.Image:
    """Side by side. The two ends of a match are dots of one colour, which follows its place in the first photo."""
    picture = to_picture(torch.cat([view.image for view in views[:2]], 1))
    height, width = views[0].camera.size
    pen, radius = ImageDraw.Draw(picture), width / 80
    for (x, y), (other_x, other_y) in matches.pixels.transpose(0, 1)[:: len(matches) // MOST_DRAWN + 1].tolist():
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(0.8 * x / width, 1 - 0.6 * y / height, 1))
        for centre in ((x, y), (width + other_x, other_y)):
            pen.circle(centre, radius, fill=(red, green, blue), outline="black")
    return picture
