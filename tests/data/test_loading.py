import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from macsplat_ns.data.loading import load_view
from macsplat_ns.data.scenes import Frame
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Camera, Lens, pinhole, pixel_centres

PLAIN = Lens()


def frame_of(path, pixels, lens=PLAIN, **options):
    Image.fromarray(pixels).save(path, **options)
    height, width = pixels.shape[:2]
    intrinsics = pinhole(0.6 * width, 0.62 * width, 0.52 * width, 0.47 * height)
    return Frame(path, Camera(torch.eye(4), intrinsics, (height, width)), lens)


def distort(x, y, lens):
    r2 = x * x + y * y
    if lens.fisheye:
        t = math.atan(math.sqrt(r2))
        gain = t * (1 + lens.k1 * t**2 + lens.k2 * t**4 + lens.k3 * t**6 + lens.k4 * t**8) / math.sqrt(r2)
        return gain * x, gain * y
    gain = 1 + lens.k1 * r2 + lens.k2 * r2**2 + lens.k3 * r2**3
    return (
        gain * x + 2 * lens.p1 * x * y + lens.p2 * (r2 + 2 * x * x),
        gain * y + 2 * lens.p2 * x * y + lens.p1 * (r2 + 2 * y * y),
    )


def test_crop_has_exact_intrinsics(tmp_path):
    frame = frame_of(tmp_path / "a.png", np.zeros((100, 200), np.uint8))
    assert torch.allclose(load_view(frame, (50, 50)).camera.intrinsics, pinhole(60.0, 62.0, 27.0, 23.5))
    assert torch.allclose(load_view(frame, (10, 100)).camera.intrinsics, pinhole(60.0, 62.0, 52.0, 3.5))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("size", [(64, 64), (70, 150)])
@pytest.mark.parametrize(
    "lens", [PLAIN, Lens(k1=-0.2, k2=0.1, k3=0.3, p1=0.02, p2=-0.03), Lens(0.1, 0.2, 0.1, 0.3, fisheye=True)]
)
@pytest.mark.parametrize("fit", [False, True])
def test_points_stay_on_their_pixels(tmp_path, name, size, lens, fit):
    height, width, (x, y) = 603, 901, distort(0.42, -0.25, lens)
    centre = torch.tensor([(0.6 * x + 0.52) * width, 0.62 * width * y + 0.47 * height])
    spot = (-(pixel_centres((height, width)) - centre).square().sum(-1) / (2 * 14**2)).exp().numpy()
    frame = frame_of(tmp_path / name, (255 * spot).round().astype(np.uint8), lens, quality=100)
    Image.fromarray((50_000 * spot).astype(np.uint16)).save(tmp_path / "depth.png")
    view = load_view(replace(frame, depth_path=tmp_path / "depth.png"), size, fit)
    expected, _ = view.camera.project(torch.tensor([0.42, -0.25, 1.0]))
    # Nearest-neighbour depth may be half a pixel of the photo away.
    for weights, tolerance in ((view.image[..., :1], 0.08), (view.depth[..., None], 0.12)):
        assert ((weights * pixel_centres(size)).sum((0, 1)) / weights.sum() - expected).norm() < tolerance


def test_a_fitted_view_keeps_the_whole_photo_and_repeats_its_border(tmp_path):
    pixels = np.repeat(np.uint8([0, 255]), 40 * 20).reshape(40, 40)
    view = load_view(frame_of(tmp_path / "a.png", pixels.T.copy()), (10, 16), fit=True)
    assert torch.allclose(view.camera.intrinsics, pinhole(6.0, 6.2, 8.2, 4.7))
    assert view.valid.tolist() == [[False] * 3 + [True] * 10 + [False] * 3] * 10
    assert view.image[0, :, 0].round().tolist() == [0] * 8 + [1] * 8


def test_a_fisheye_gets_a_centred_camera_that_it_fills(tmp_path):
    frame = frame_of(tmp_path / "a.png", np.zeros((60, 90), np.uint8), Lens(0.06, fisheye=True))
    view = load_view(frame, (30, 30))
    assert view.camera.principal_point.tolist() == [15, 15] and view.valid.float().mean() > 0.95
    assert view.camera.focal[0] < 26  # wider than the lens's own 27 would give


@pytest.mark.parametrize("lens", [PLAIN, Lens(k1=-0.1), Lens(fisheye=True)])
def test_shrinking_is_antialiased(tmp_path, lens):
    stripes = np.tile(np.uint8([0, 255]), (210, 105))
    assert (load_view(frame_of(tmp_path / "a.png", stripes, lens), (30, 30)).image - 0.5).abs().max() < 0.05


def test_pixels_outside_the_lens_are_invalid(tmp_path):
    valid = load_view(frame_of(tmp_path / "a.png", np.zeros((60, 60), np.uint8), Lens(k1=0.3)), (30, 30)).valid
    assert valid[5:25, 5:25].all() and not valid[0, 0] and not valid[-1, -1]


def test_coarse_depth_and_mask_are_not_blended(tmp_path):
    frame = frame_of(tmp_path / "a.png", np.zeros((40, 40), np.uint8))
    Image.fromarray(np.uint16([[1000, 40_000], [0, 2000]])).save(tmp_path / "depth.png")
    Image.fromarray(np.uint8([[255, 255], [255, 0]])).save(tmp_path / "mask.png")
    view = load_view(replace(frame, depth_path=tmp_path / "depth.png", mask_path=tmp_path / "mask.png"), (4, 4))
    assert torch.allclose(view.depth, torch.tensor([[1.0, 1, 40, 40]] * 2 + [[0, 0, 0, 0]] * 2))
    assert view.valid.tolist() == [[True] * 4] * 2 + [[True, True, False, False]] * 2


@pytest.mark.parametrize(
    ("pixel", "colour", "valid"),
    [
        (np.uint8(51), [0.2] * 3, True),
        (np.uint16(13107), [0.2] * 3, True),
        (np.uint8([51, 255]), [0.2] * 3, True),
        (np.uint8([255, 51, 0, 255]), [1, 0.2, 0], True),
        (np.uint8([255, 51, 0, 0]), [0] * 3, False),
    ],
)
def test_pixel_formats(tmp_path, pixel, colour, valid):
    view = load_view(frame_of(tmp_path / "a.png", np.full((8, 8, *pixel.shape), pixel)), (4, 4))
    assert view.image[1, 1].tolist() == pytest.approx(colour)
    assert view.valid[1, 1] == valid


def test_exif_orientation_counts_only_when_the_stored_size_does_not_fit(tmp_path):
    pixels, exif = np.zeros((16, 32), np.uint8), Image.Exif()
    pixels[:, :16], exif[ExifTags.Base.Orientation] = 255, 6
    stored = frame_of(tmp_path / "a.jpg", pixels, exif=exif)
    upright = replace(stored, camera=replace(stored.camera, size=(32, 16)))
    assert load_view(stored, (2, 2)).image[..., 0].round().tolist() == [[1, 0], [1, 0]]
    assert load_view(upright, (2, 2)).image[..., 0].round().tolist() == [[1, 1], [0, 0]]


def test_bad_files_are_named(tmp_path):
    frame = frame_of(path := tmp_path / "a.png", np.zeros((20, 40), np.uint8))
    with pytest.raises(InputError, match=r"a\.png is 40 x 20 pixels, but its camera says 80 x 40"):
        load_view(replace(frame, camera=frame.camera.resized((40, 80))), (8, 8))
    with pytest.raises(InputError, match=r"a\.png is not a depth map"):
        load_view(replace(frame, depth_path=path), (8, 8))
    Image.new("L", (20, 40)).save(tmp_path / "mask.png")
    with pytest.raises(InputError, match=r"mask\.png is 20 x 40"):
        load_view(replace(frame, mask_path=tmp_path / "mask.png"), (8, 8))
    path.write_bytes(path.read_bytes()[:45])
    with pytest.raises(InputError, match=r"a\.png cannot be read"):
        load_view(frame, (8, 8))
