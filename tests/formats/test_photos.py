import io
import math
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from macsplat_ns.errors import InputError
from macsplat_ns.formats.photos import open_photo

Tag = ExifTags.Base
RAMPS = np.stack(np.broadcast_arrays(np.arange(48)[:, None] * 5, np.arange(64) * 4, 90), -1).astype(np.uint8)


def pixels(path):
    return np.asarray(open_photo(path).picture).astype(int)


def tagged(**tags):
    exif = Image.Exif()
    for name, value in tags.items():
        (exif if name == "Orientation" else exif.get_ifd(ExifTags.IFD.Exif))[Tag[name]] = value
    return exif


@pytest.mark.parametrize("suffix", ["JPG", "jfif", "png", "heic", "hif", "avif", "webp", "tif"])
def test_every_format_is_turned_upright_once(tmp_path, suffix):
    Image.fromarray(RAMPS).save(path := tmp_path / f"é 1.{suffix}", exif=tagged(Orientation=6).tobytes())
    assert np.abs(pixels(path) - np.rot90(RAMPS, -1)).mean() < 4


def test_a_camera_may_refer_to_the_stored_pixels_or_the_upright_ones(tmp_path):
    Image.fromarray(RAMPS).save(path := tmp_path / "a.jpg", exif=tagged(Orientation=6))
    assert open_photo(path, (48, 64)).pending_turn == Image.Transpose.ROTATE_270
    assert open_photo(path, (48, 64), at_least=(10, 10)).extent == (12, 16)
    assert open_photo(path, (64, 48)).picture.size == (48, 64)
    with pytest.raises(InputError, match=r"a\.jpg is 48 x 64 pixels, but its camera says 32 x 24"):
        open_photo(path, (24, 32))


def test_other_modes_keep_their_colours(tmp_path):
    grey = RAMPS[..., 1]
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey.astype(np.float32) / 255).save(tmp_path / "float.tif")
    for name in ("grey.png", "deep.png", "float.tif"):
        assert (pixels(tmp_path / name) == grey[..., None]).all()
    Image.fromarray(RAMPS).convert("CMYK").save(tmp_path / "print.jpg", quality=95)
    assert np.abs(pixels(tmp_path / "print.jpg") - RAMPS).mean() < 2


def test_alpha_is_kept_only_if_it_hides_something(tmp_path):
    Image.fromarray(np.dstack([RAMPS, RAMPS[..., 0]])).save(tmp_path / "cut.png")
    Image.fromarray(RAMPS).convert("RGBA").save(tmp_path / "opaque.png")
    assert (pixels(tmp_path / "cut.png")[..., 3] == RAMPS[..., 0]).all()
    assert (pixels(tmp_path / "opaque.png") == RAMPS).all()


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_green = srgb.replace(b"rXYZ", b"swap").replace(b"gXYZ", b"rXYZ").replace(b"swap", b"gXYZ")
    Image.fromarray(RAMPS).save(tmp_path / "a.png", icc_profile=red_for_green)
    assert np.abs(pixels(tmp_path / "a.png") - RAMPS[..., [1, 0, 2]]).max() <= 1


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "expected"),
    [
        (12, 13, (200, 100, 60), (215, 93, 47)),  # Display P3
        (9, 16, (97, 97, 97), (101, 101, 101)),  # a grey of 26 nits, in PQ
        (9, 18, (97, 97, 97), (101, 101, 101)),  # and in HLG
        (9, 16, (192, 192, 192), (251, 251, 251)),  # 1,000 nits
    ],
)
def test_an_nclx_tag_is_applied(tmp_path, primaries, transfer, stored, expected):
    tags = {"color_primaries": primaries, "transfer_characteristics": transfer}
    Image.new("RGB", (64, 64), stored).save(tmp_path / "a.heic", quality=-1, save_nclx_profile=True, **tags)
    Image.new("RGB", (64, 64), stored).save(avif := tmp_path / "a.avif", quality=100)
    data = avif.read_bytes()
    start = data.index(b"nclx") + 4
    avif.write_bytes(data[:start] + struct.pack(">HH", primaries, transfer) + data[start + 4 :])
    for path in (tmp_path / "a.heic", avif):
        assert pixels(path)[9, 9] == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.dng", {"format": "TIFF"}, "RAW"),
        ("a.tif", {"tiffinfo": {50706: b"\1\4\0\0"}}, "RAW"),
        ("a.jpg", {"xmp": b"<GPano:ProjectionType>equirectangular</GPano:ProjectionType>"}, "360"),
    ],
)
def test_raw_files_and_spheres_are_refused(tmp_path, name, options, cause):
    Image.fromarray(RAMPS).save(tmp_path / name, **options)
    with pytest.raises(InputError, match=f"{name} is .*{cause}"):
        open_photo(tmp_path / name)


def test_damaged_metadata_does_not_spoil_a_photo(tmp_path):
    Image.fromarray(RAMPS).save(tmp_path / "a.png", icc_profile=b"no profile", exif=b"Exif\0\0no tags here")
    assert (pixels(tmp_path / "a.png") == RAMPS).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "heic", "webp", "tif"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_file_that_was_cut_short_is_named(tmp_path, suffix, share):
    Image.effect_noise((128, 128), 50).save(path := tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"a\.{suffix} cannot be read"):
        open_photo(path)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(InputError, match=r"huge\.png has more than 120 megapixels"):
        open_photo(tmp_path / "huge.png")


PHONE = {"FocalLengthIn35mmFilm": 26, "ExifImageWidth": 4032, "ExifImageHeight": 3024}
PHONE_FOCAL = 26 / math.hypot(36, 24) * 500
FULL_FRAME = {"FocalLength": 50.0, "FocalPlaneXResolution": 6000 / 3.6, "FocalPlaneResolutionUnit": 3}


@pytest.mark.parametrize(
    ("tags", "size", "focal", "is_cropped"),
    [
        ({"FocalLengthIn35mmFilm": 26}, (400, 300), PHONE_FOCAL, False),
        (PHONE, (400, 300), PHONE_FOCAL, False),
        (PHONE, (300, 400), PHONE_FOCAL, False),
        (PHONE, (300, 300), PHONE_FOCAL, True),
        (PHONE, (400, 225), PHONE_FOCAL, True),
        ({"FocalLengthIn35mmFilm": 26}, (400, 225), PHONE_FOCAL, False),
        ({"FocalLengthIn35mmFilm": 50, "FocalLength": 50.0}, (360, 202), 500, False),
        (FULL_FRAME | {"ExifImageWidth": 6000, "ExifImageHeight": 4000}, (360, 240), 500, False),
    ],
)
def test_the_focal_length_follows_resizing_and_cropping(tmp_path, tags, size, focal, is_cropped):
    Image.new("RGB", size).save(tmp_path / "a.jpg", exif=tagged(**tags))
    found = open_photo(tmp_path / "a.jpg").focal
    assert (found.pixels, found.is_cropped) == (pytest.approx(focal), is_cropped)


@pytest.mark.parametrize("tags", [{}, {"FocalLengthIn35mmFilm": 0}, {"FocalLength": 4.2}])
def test_tags_that_do_not_settle_it_give_no_focal_length(tmp_path, tags):
    Image.new("RGB", (40, 30)).save(tmp_path / "a.jpg", exif=tagged(**tags))
    assert open_photo(tmp_path / "a.jpg").focal is None
