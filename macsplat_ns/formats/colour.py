"""From the colour spaces that HEIC, AVIF and video name by number (nclx, ITU-T H.273) to sRGB."""

import numpy as np
from jaxtyping import Float
from PIL import Image

Colours = Float[np.ndarray, "count 3"]

BT709, BT2020, DISPLAY_P3 = 1, 9, 12
PRIMARIES = {  # x and y of red, green and blue
    BT709: ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    DISPLAY_P3: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
}
D65 = 0.3127, 0.3290
PQ, HLG = 16, 18
WHITE_NITS, HLG_PEAK_NITS = 203, 1000  # of paper in an HDR picture, and of HLG's reference display
KNEE = 0.6  # HDR colours that are brighter than this share of white are compressed
STRIP_PIXELS = 2**16  # converted at once


def nclx_to_srgb(picture: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Other primaries and curves than those above are so near to sRGB's that players show them as they are."""
    primaries = primaries if primaries in PRIMARIES else BT709
    if primaries == BT709 and transfer not in (PQ, HLG):
        return picture
    srgb_from_own = np.linalg.solve(_xyz_from_rgb(BT709), _xyz_from_rgb(primaries))
    levels = np.array(picture.convert("RGB"))
    for strip in np.array_split(levels.reshape(-1, 3), picture.width * picture.height // STRIP_PIXELS + 1):
        light = _linear(strip / np.float32(255), transfer) @ srgb_from_own.T.astype(np.float32)
        strip[:] = (255 * _encoded(light.clip(min=0), transfer)).round().clip(0, 255)
    return Image.fromarray(levels)


def _encoded(light: Colours, transfer: int) -> Colours:
    if transfer in (PQ, HLG):
        # One factor for the three channels keeps the hue.
        peak = light.max(1, keepdims=True).clip(min=KNEE)
        light *= (1 - (1 - KNEE) ** 2 / (peak + 1 - 2 * KNEE)) / peak
    return np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _linear(coded: Colours, transfer: int) -> Colours:
    """White is 1."""
    if transfer == PQ:
        root = coded ** (1 / 78.84375)
        return ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610) * 1e4 / WHITE_NITS
    if transfer == HLG:
        scene = np.where(coded < 0.5, coded**2 / 3, (np.exp((coded - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        luminance = scene @ _xyz_from_rgb(BT2020)[1]
        return scene * luminance[:, None] ** 0.2 * HLG_PEAK_NITS / WHITE_NITS
    return np.where(coded < 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)


def _xyz_from_rgb(primaries: int) -> Float[np.ndarray, "3 3"]:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*PRIMARIES[primaries], D65)]).T
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])
