"""From what the user passes to upright copies with their cameras. No network runs here."""

from contextlib import nullcontext
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from rich.progress import Progress

from macsplat_ns.data.readers.captures import write_capture
from macsplat_ns.data.scenes import Frame
from macsplat_ns.errors import InputError
from macsplat_ns.geometry.cameras import Lens, pinhole
from macsplat_ns.reconstruction import capture
from macsplat_ns.reconstruction.capture import read_photos, without_duplicates
from macsplat_ns.reconstruction.sources import find_sources
from tests.render.scenes import tilted_camera


def noise(seed):
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8), (64, 48))


def write(folder, *names, exif=b""):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(noise(seed)).save(folder / name, exif=exif)
    return [folder / name for name in names]


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.fixture
def copy(tmp_path_factory):
    def copies(*arguments, **known):
        return read_photos(
            find_sources(*arguments, **known)[0], 10**6, tmp_path_factory.mktemp("to"), Progress(disable=True)
        )

    return copies


def test_stray_files_in_a_folder_are_passed_over(tmp_path):
    photos = write(tmp_path, "a é.png", "B.JPG", "old/c.jpg")
    for name in ("._B.JPG", ".DS_Store", "B.MOV", "notes.txt"):
        (tmp_path / name).write_text("no photo")
    assert [source.content for source in find_sources(str(tmp_path))[0]] == photos[:2]


@pytest.mark.parametrize(
    ("count", "message"), [(0, "holds no photos"), (1, r"0\.jpg is the only"), (501, "limit is 500")]
)
def test_the_number_of_photos_is_checked_before_any_is_read(tmp_path, count, message):
    for index in range(count):
        (tmp_path / f"{index}.jpg").touch()
    with pytest.raises(InputError, match=message):
        find_sources(tmp_path)


def test_each_shot_counts_once_and_no_picture_goes_unmentioned(tmp_path, caplog):
    photos = write(tmp_path, "a.jpg", "b.heic", "c.jfif", "A.HEIC", "c.depth.png", "d.gif", exif=oriented(1))
    for name in ("a.CR3", "b.mov", "e.dng"):
        (tmp_path / name).touch()
    sources, left_out = find_sources(tmp_path)
    assert [source.content for source in sources] == photos[:3]
    assert list(left_out) == [str(tmp_path / "d.gif"), str(tmp_path / "e.dng")]
    assert all(name in caplog.text for name in ("A.HEIC", "a.CR3", "b.mov", "c.depth.png"))


def test_a_stereo_file_is_two_photos(tmp_path, copy):
    left, right, preview = (Image.fromarray(noise(seed)) for seed in range(3))
    left.save(tmp_path / "a.mpo", save_all=True, append_images=[right, preview.reduce(2)], quality=100, subsampling=0)
    copies = [photo.frame.image_path for photo in copy(tmp_path / "a.mpo")]
    assert [path.stem for path in copies] == ["a_1", "a_2"]
    assert np.abs(np.asarray(Image.open(copies[1]), int) - noise(1)).mean() < 2


def test_the_same_photo_is_recognised_in_another_format(tmp_path, copy):
    first, second = write(tmp_path, "a.png", "b.png")
    Image.open(first).resize((128, 96)).save(tmp_path / "c.jpg", quality=98)
    kept, left_out = without_duplicates(copy([first, second, tmp_path / "c.jpg", second]))
    assert [photo.name for photo in kept] == [str(first), str(second)]
    assert left_out == {str(tmp_path / "c.jpg"): "it is the same photo as a.png"}
    with pytest.raises(InputError, match=r"a\.png and .*c\.jpg are the same photo"):
        without_duplicates(copy([first, tmp_path / "c.jpg"]))


def test_many_photos_are_kept_small_and_viewed_from_their_copies(copy, monkeypatch):
    few = copy([noise(0), noise(1)])
    monkeypatch.setattr(capture, "KEPT_PIXELS_IN_ALL", 2 * 16 * 12)
    many = copy([noise(0), noise(1)])
    assert many[0].picture.size == (16, 12)
    few[0].frame.image_path.unlink()  # a few photos are decoded only once
    assert torch.equal(many[0].view((48, 64)).image, few[0].view((48, 64)).image)


@pytest.mark.parametrize(("orientation", "quarters"), [(1, 0), (6, -1)])
def test_given_depth_turns_with_its_photo(tmp_path, copy, orientation, quarters):
    millimetres = 100 * np.arange(12 * 16, dtype=np.uint16).reshape(12, 16)
    Image.fromarray(millimetres).save(tmp_path / "lidar.png")
    photos = write(tmp_path, "a.png", "b.png", exif=oriented(orientation))
    given = [Frame(path, tilted_camera((48, 64)), depth_path=tmp_path / "lidar.png") for path in photos]
    write_capture(tmp_path / "transforms.json", given)
    photo = copy(tmp_path)[0]
    expected = np.rot90(np.kron(millimetres / 1000, np.ones((4, 4))), quarters)
    np.testing.assert_allclose(photo.view(photo.frame.camera.size).depth, expected, rtol=1e-6)


def test_photos_without_a_camera_are_named(tmp_path):
    photos = write(tmp_path, "a.png", "b.png", "c.png")
    write_capture(tmp_path / "transforms.json", [Frame(path, tilted_camera((48, 64))) for path in photos[:2]])
    for sources, unlisted in (find_sources(tmp_path), find_sources(photos, cameras=tmp_path / "transforms.json")):
        assert [source.frame.image_path for source in sources] == photos[:2]
        assert list(unlisted) == [str(photos[2])]


def test_a_tagged_photo_gives_the_same_copy_as_one_turned_beforehand(tmp_path, copy):
    tagged = copy(write(tmp_path, "a.png", "b.png", exif=oriented(6)))
    for ours, theirs in zip(tagged, copy([np.rot90(noise(seed), -1) for seed in (0, 1)]), strict=True):
        assert ours.frame.image_path.read_bytes() == theirs.frame.image_path.read_bytes()
        assert torch.equal(ours.frame.camera.intrinsics, theirs.frame.camera.intrinsics)


@pytest.mark.parametrize(("orientation", "quarters"), [(6, -1), (3, 2), (8, 1), (2, 0)])
def test_a_given_camera_and_mask_turn_with_their_photo(tmp_path, copy, orientation, quarters):
    camera = replace(tilted_camera((48, 64)), intrinsics=pinhole(50.0, 55.0, 29.0, 27.0))
    Image.fromarray(mask := noise(5)[..., 0] > 128).save(tmp_path / "mask.png")
    photos = write(tmp_path, "a.png", "b.png", exif=oriented(orientation))
    given = [Frame(path, camera, Lens(k1=0.1, p1=0.05, p2=-0.03), mask_path=tmp_path / "mask.png") for path in photos]
    write_capture(tmp_path / "transforms.json", given)
    turned = copy(tmp_path)[0].frame

    def colours(frame, pixels):
        points = frame.camera.to_camera_frame(camera.unproject(torch.ones(48, 64))[10:-10, 10:-10]).reshape(-1, 3)
        lens = np.array([frame.lens.k1, 0, frame.lens.p1, frame.lens.p2])
        found, _ = cv2.projectPoints(points.numpy(), np.zeros(3), np.zeros(3), frame.camera.intrinsics.numpy(), lens)
        return cv2.remap(pixels.astype(np.float32), found - 0.5, None, cv2.INTER_LINEAR)

    assert (np.asarray(Image.open(turned.image_path)) == np.rot90(noise(0), quarters)).all()
    assert (np.asarray(Image.open(turned.mask_path)) == np.rot90(mask, quarters)).all()
    np.testing.assert_allclose(colours(turned, np.rot90(noise(0), quarters)), colours(given[0], noise(0)), atol=1.5)


def test_copies_keep_their_order_and_lose_their_metadata(tmp_path, copy):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (51.0, 30.0, 0.0)
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 26
    photos = write(tmp_path, "right/x.jpg", "left/X.png", exif=exif.tobytes())
    Image.open(photos[0]).save(photos[0], exif=exif, comment="secret", xmp=b"secret")
    copies = copy(photos)
    assert [each.frame.image_path.name for each in copies] == ["01_x.jpg", "02_X.png"]
    for each in copies:
        assert each.calibration == "exif"
        assert not Image.open(each.frame.image_path).getexif() and b"secret" not in each.frame.image_path.read_bytes()


def test_arrays_of_every_kind_are_the_same_photos(copy):
    kinds = [
        noise(0),
        noise(1) / 255,
        noise(2).astype(np.uint16) * 257,
        torch.tensor(noise(3)),
        Image.fromarray(noise(4)),
    ]
    for seed, each in enumerate(copy(kinds)):
        assert each.calibration == "unknown"
        assert (np.asarray(Image.open(each.frame.image_path)) == noise(seed)).all()


@pytest.mark.parametrize(
    ("second", "message"),
    [(noise(1).transpose(2, 0, 1), "has the shape"), (noise(1) * 1.0, "must hold"), (noise(1)[:8], "is too small")],
)
def test_arrays_that_are_no_photos_are_refused(copy, second, message):
    with pytest.raises(InputError, match=f"photo 2 {message}"):
        copy([noise(0), second])


def test_intrinsics_are_given_once_or_for_each_photo(copy):
    photos, matrix = [noise(0), noise(1)], pinhole(50.0, 55.0, 29.0, 27.0)
    for intrinsics in ((50, 55, 29, 27), matrix, [(70, 70, 32, 24), (50, 55, 29, 27)]):
        second = copy(photos, intrinsics=intrinsics)[1]
        assert second.calibration == "exact" and torch.equal(second.frame.camera.intrinsics, matrix)
    with pytest.raises(InputError, match="takes FX FY CX CY"):
        copy(photos, intrinsics=(50, 29, 27))
    with pytest.raises(InputError, match=r"photo 1: the principal point \(290, 270\) lies outside"):
        copy(photos, intrinsics=(500, 550, 290, 270))


@pytest.mark.parametrize(("factor", "message"), [(2.0, "not rigid"), (torch.nan, "not finite")])
def test_cameras_from_python_are_checked_like_those_from_a_file(factor, message):
    good = tilted_camera((48, 64))
    with pytest.raises(InputError, match=f"camera of photo 2 .* {message}"):
        find_sources([noise(0), noise(1)], [good, replace(good, world_from_camera=factor * good.world_from_camera)])


@pytest.mark.parametrize(("offset", "is_refused"), [(3e3, False), (5e6, True)])
def test_map_coordinates_are_refused_because_they_would_be_rounded(tmp_path, offset, is_refused):
    frames = [Frame(path, tilted_camera((48, 64))) for path in write(tmp_path, "a.png", "b.png")]
    for step, frame in enumerate(frames):
        frame.camera.position.add_(offset + step)
    write_capture(tmp_path / "transforms.json", frames)
    with pytest.raises(InputError, match="Subtract one offset") if is_refused else nullcontext():
        assert len(find_sources(tmp_path)[0]) == 2
