"""The page in headless Chromium, used as a person would. What it shows is read from screenshots."""

import io
import json
import runpy
import shlex
import shutil
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

from macsplat_ns.cli import main
from macsplat_ns.formats.ply import read_ply, write_ply
from macsplat_ns.geometry.cameras import Lens
from macsplat_ns.geometry.gaussians import Gaussians, sh_from_colour
from macsplat_ns.render.renderer import render
from macsplat_ns.viewer import packing
from macsplat_ns.viewer.page import write_page
from macsplat_ns.viewer.scene import open_scene
from tests.viewer.results import BACKGROUND, HEIGHT, WIDTH, cameras_around, needles, serving, write_result

MIDDLE = np.array([WIDTH / 2, HEIGHT / 2])


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert found, "Install Chromium or Chrome, as `make test` does."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=["--enable-unsafe-swiftshader"])


@pytest.fixture
def visit(browser):
    """Opens a .ply through the server, or an .html from the disk."""
    errors = []
    with ExitStack() as stack:

        def open_page(path, size=(WIDTH, HEIGHT), before=""):
            options = {"viewport": {"width": size[0], "height": size[1]}, "offline": path.suffix == ".html"}
            page = stack.enter_context(browser.new_context(reduced_motion="reduce", **options)).new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.add_init_script(before)
            page.goto(path.as_uri() if path.suffix == ".html" else stack.enter_context(serving(path)).address)
            page.wait_for_selector("body:not([data-state=loading])")
            return page

        yield open_page
    assert not errors


def picture(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")  # as for a resize
    page.wait_for_selector("canvas[aria-busy=false]")
    shot = page.screenshot(style="header, footer { display: none }", clip=page.locator("canvas").bounding_box())
    return np.asarray(Image.open(io.BytesIO(shot)).convert("RGB")) / 255


def psnr(first, second):
    return -10 * np.log10(np.mean((first - second) ** 2) + 1e-12)


def rendered(gaussians, camera, background=BACKGROUND):
    return render(gaussians, camera, torch.tensor(background)).colour.clamp(0, 1).numpy()


def drag(page, start, end, button="left"):
    page.mouse.move(*start)
    page.mouse.down(button=button)
    page.mouse.move(*end)
    page.mouse.up(button=button)


def saved_command(page, label):
    page.get_by_role("button", name=label).click()
    return shlex.split(page.locator("#command:visible").text_content())


def test_the_picture_is_an_independent_renderers(visit, test_data, tmp_path):
    independent = runpy.run_path(str(test_data / "bench/splat.py"))
    splat = write_result(tmp_path) / "splat.ply"
    main(["export", str(tmp_path)])
    for page, floor in ((visit(splat), 45), (visit(tmp_path / "splat.html"), 35)):
        for number, camera in enumerate(cameras_around(), 1):
            page.locator("#viewpoints").get_by_text(str(number)).click()
            matrices = camera.world_from_camera.numpy(), camera.intrinsics.numpy()
            true = independent["render"](independent["read_ply"](splat), *matrices, (WIDTH, HEIGHT), BACKGROUND)
            assert psnr(picture(page), true) > floor and true.std((0, 1)).mean() > 0.1


def test_many_blocks_and_a_palette_of_harmonics(visit, tmp_path, monkeypatch):
    for name, value in {"BLOCK": 4096, "PALETTE_GROUPS": 20}.items():
        monkeypatch.setattr(packing, name, value)
    gaussians = needles(9000, degree=1, size=0.3)
    gaussians.sh[:, 1:] = 0.5 * torch.randn(40, 3, 3)[torch.randint(40, (9000,))]
    main(["export", str(write_result(tmp_path, gaussians))])
    true = rendered(gaussians, cameras_around()[0])
    assert psnr(rendered(replace(gaussians, sh=gaussians.sh[:, :1]), cameras_around()[0]), true) < 25
    assert psnr(picture(visit(tmp_path / "splat.ply")), true) > 45
    assert psnr(picture(visit(tmp_path / "splat.html")), true) > 35


def test_a_scene_in_millimetres_is_moved_by_mouse_touch_and_keys_without_the_server(visit, tmp_path):
    """A white ball at the origin, whose radius and place on screen say where the camera is."""
    white = sh_from_colour(torch.ones(1, 1, 3))
    ball = Gaussians(torch.zeros(1, 3), torch.full((1, 3), 150.0), torch.eye(4)[:1], torch.ones(1), white)
    page, requests = visit(write_result(tmp_path, ball, unit=1000) / "splat.ply"), []
    page.on("request", lambda request: requests.append(request.url))

    def measure():
        rows, columns = np.nonzero(picture(page)[..., 0] > 0.6)
        return np.sqrt(len(rows) / np.pi), np.array([columns.mean(), rows.mean()]) + 0.5 - MIDDLE

    radius, _ = measure()
    page.mouse.move(*MIDDLE)
    page.mouse.wheel(0, 300)
    assert 0.5 * radius < measure()[0] < 0.8 * radius
    page.mouse.wheel(0, -300)
    assert measure()[0] == pytest.approx(radius, rel=0.01)

    drag(page, (100, 100), (200, 130))  # an orbit keeps its target in the middle
    drag(page, (300, 100), (360, 140), "right")
    assert measure()[1] == pytest.approx([60, 40], abs=1)
    page.mouse.dblclick(*(MIDDLE + np.array([60, 40])))
    assert measure()[1] == pytest.approx([0, 0], abs=1)

    page.keyboard.press("r")
    touch = page.context.new_cdp_session(page)
    for kind, gap in (("touchStart", 40), ("touchMove", 80), ("touchEnd", None)):
        points = [{"x": MIDDLE[0] + side * gap, "y": MIDDLE[1]} for side in (-1, 1)] if gap else []
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert measure()[0] == pytest.approx(2 * radius, rel=0.03)
    page.keyboard.press("-")
    page.keyboard.press("d")
    assert measure()[0] < 1.97 * radius and measure()[1][0] < -3
    assert not requests


def test_the_video_is_what_was_previewed(visit, tmp_path):
    folder = write_result(tmp_path / "<b>x</script> isn't $HOME", needles(150, size=2))
    page = visit(folder / "splat.ply", size=(640 + 320, 360))
    page.click("#open-crop")
    page.fill("#turn", "30")
    page.get_by_label("Right").fill("0.1")
    page.fill("#background", "#c08020")
    page.click("#open-path")
    page.select_option("#video-size", "640x360")
    page.click("#add-view")
    drag(page, (100, 100), (300, 150))
    page.fill("#field", "60")
    page.click("#add-view")
    page.fill("#seconds", "1")
    page.press("#seconds", "Enter")
    page.click("#play")
    page.get_by_role("button", name="Play").wait_for()
    previews = {29: picture(page)}
    page.fill("#timeline", "12")
    previews[12] = picture(page)

    command = saved_command(page, "Save path")
    main(command[1:])
    with av.open(str(folder / "renders/tour/flight.mp4")) as video:
        frames = [frame.to_ndarray(format="rgb24") / 255 for frame in video.decode()]
    assert len(frames) == 30 and psnr(frames[12], frames[13]) < 36
    assert all(psnr(frames[index], preview) > 39 for index, preview in previews.items())
    assert json.loads((folder / "camera_paths/tour.json").read_text())["crop"]
    assert previews[12][0, 0] == pytest.approx([0.75, 0.5, 0.125], abs=0.01)


def test_a_crop_is_saved_as_it_is_shown_and_as_a_new_file(visit, tmp_path):
    page = visit(write_result(tmp_path) / "splat.ply", size=(WIDTH + 320, HEIGHT))
    page.click("#open-crop")
    first = saved_command(page, "Save cropped copy")[2]
    handle = page.locator("circle.x").last.bounding_box()
    drag(page, (handle["x"] + 9, handle["y"] + 9), (handle["x"] - 70, handle["y"]))
    page.fill("#background", "#ffffff")
    page.click("#open-crop")
    page.set_viewport_size({"width": WIDTH, "height": HEIGHT})
    shown = picture(page)
    page.click("#open-crop")
    command = saved_command(page, "Save cropped copy")
    assert (first, command[2]) == (str(tmp_path / "splat-cropped.ply"), str(tmp_path / "splat-cropped-2.ply"))
    whole, wide, narrow = (read_ply(tmp_path / f"splat{end}.ply") for end in ("", "-cropped", "-cropped-2"))
    assert len(whole.means) == 500 > len(wide.means) > len(narrow.means) > 50
    assert psnr(shown, rendered(narrow, cameras_around()[0], [1.0] * 3)) > 45
    main(command[1:])
    assert psnr(shown, picture(visit(tmp_path / "splat-cropped-2.html"))) > 35


@pytest.mark.parametrize("lens", [Lens(k1=-0.2, p1=0.01, p2=-0.02), Lens(k1=0.1, fisheye=True)])
def test_the_photo_is_shown_undistorted_in_the_splats_place(visit, tmp_path, lens):
    pixels = cv2.resize(np.random.default_rng(0).integers(0, 256, (18, 24, 3), np.uint8), (WIDTH, HEIGHT))
    page = visit(write_result(tmp_path, needles(50), lens=lens, photo=Image.fromarray(pixels)) / "splat.ply")
    splat = picture(page)
    page.click("#flip")
    matrix = cameras_around()[0].intrinsics.double().numpy() - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    undistort = cv2.fisheye.initUndistortRectifyMap if lens.fisheye else cv2.initUndistortRectifyMap
    maps = undistort(matrix, np.array([lens.k1, 0, lens.p1, lens.p2]), np.eye(3), matrix, (WIDTH, HEIGHT), cv2.CV_32F)
    true = cv2.remap(pixels, *maps, cv2.INTER_LINEAR) / 255
    assert psnr(picture(page), true) > 40 and psnr(pixels / 255, true) < 25
    page.keyboard.press("p")
    assert np.array_equal(picture(page), splat)


def test_a_bare_splat_opens_upright_and_in_view(visit, tmp_path):
    gaussians = needles(degree=0, unit=1000)
    gaussians.sh[:] = sh_from_colour(torch.eye(3)[(gaussians.means[:, 1:2] > 0).long()])  # red above, green below
    write_ply(tmp_path / "bare.ply", replace(gaussians, means=gaussians.means + 9000))
    top, bottom = np.split(picture(visit(tmp_path / "bare.ply")), 2)
    assert top[..., 0].mean() > 3 * top[..., 1].mean() and bottom[..., 1].mean() > 3 * bottom[..., 0].mean() > 0


def test_a_name_stays_text_and_a_sent_page_holds_nothing_private(visit, tmp_path):
    folder = write_result(tmp_path / "kitchen", needles(20))
    main(["export", str(folder)])
    text = (folder / "splat.html").read_text("utf-8")
    assert not any(private in text for private in (tmp_path.name, "private_", "image/png;"))

    name = "<b>x</script>"  # which no folder can be called, because of its slash
    write_page(tmp_path / "named.html", replace(open_scene(folder / "splat.ply"), name=name))
    page = visit(tmp_path / "named.html")
    assert page.title() == page.inner_text("h1") == name and not page.locator("b").count()
    assert not page.is_visible("#flip") and page.is_visible("#home")


def test_the_page_says_why_it_cannot_draw(visit, tmp_path):
    main(["export", str(write_result(tmp_path, needles(20)))])
    page = visit(tmp_path / "splat.html", before="HTMLCanvasElement.prototype.getContext = () => null")
    assert "needs WebGL2" in page.inner_text("#notice")
    (tmp_path / "cut.html").write_bytes((tmp_path / "splat.html").read_bytes()[:-300])
    assert "cut short" in visit(tmp_path / "cut.html").inner_text("#notice")


def add_view(page, field_of_view):
    page.fill("#field", str(field_of_view))
    page.click("#add-view")


def save_fields_of_view(page):
    command = saved_command(page, "Save path")
    document = json.loads(Path(command[command.index("--cameras") + 1]).read_text())
    return np.array([frame["fov"] for frame in document["camera_path"]])


@pytest.mark.parametrize("is_loop", [False, True])
@pytest.mark.parametrize("fields_of_view", [(100, 10, 10), (120, 10, 10), (20, 25, 110)])
def test_field_of_view_is_monotone_between_views(visit, tmp_path, fields_of_view, is_loop):
    page = visit(write_result(tmp_path, needles(5)) / "splat.ply", size=(960, 600))
    page.click("#open-path")
    page.select_option("#video-size", "640x360")
    page.set_checked("#loop", is_loop)
    for field_of_view in fields_of_view:
        add_view(page, field_of_view)
    saved = save_fields_of_view(page)
    assert [saved.min(), saved.max()] == pytest.approx([min(fields_of_view), max(fields_of_view)], abs=0.05)
    segments = list(pairwise(fields_of_view + fields_of_view[:is_loop]))
    for (start, end), values in zip(segments, np.split(saved, len(segments)), strict=True):
        assert [values[0], values[-1]] == pytest.approx([start, end], abs=0.2)
        assert (np.diff(values) * np.sign(end - start) >= 0).all()
        assert min(start, end) - 1e-6 < values.min() <= values.max() < max(start, end) + 1e-6


def test_changing_field_updates_the_views_already_added(visit, tmp_path):
    page = visit(write_result(tmp_path, needles(5)) / "splat.ply", size=(960, 600))
    page.click("#open-path")
    page.select_option("#video-size", "640x360")
    add_view(page, 40)
    drag(page, (100, 200), (300, 250))
    add_view(page, 50)
    page.fill("#field", "90")
    assert save_fields_of_view(page) == pytest.approx(np.full(90, 90))


@pytest.mark.parametrize("change", ["other_splat", "overwritten_splat", "restart"])
def test_open_tab_saves_only_beside_its_own_splat(browser, tmp_path, change):
    splat_path = write_result(tmp_path / "first", needles(20)) / "splat.ply"
    other_path = write_result(tmp_path / "second", needles(30)) / "splat.ply"
    with browser.new_context(reduced_motion="reduce") as context, ExitStack() as servers:
        server = servers.enter_context(serving(splat_path))
        page = context.new_page()
        page.goto(server.address)
        page.wait_for_selector("body[data-state=ready]")
        if change == "overwritten_splat":
            shutil.copyfile(other_path, splat_path)
        else:
            servers.close()
            next_path = splat_path if change == "restart" else other_path
            assert servers.enter_context(serving(next_path, server.server_address[1])).address == server.address

        page.click("#open-crop")
        page.click("#save-crop")
        messages = [page.locator("#outcome:visible").inner_text()]
        page.click("#open-path")
        page.select_option("#video-size", "640x360")
        page.click("#add-view", click_count=2)
        page.click("#save-path")
        messages.append(page.locator("#outcome:visible").inner_text())

    expected_text = {"other_splat": "a different splat", "overwritten_splat": "has changed", "restart": "Saved"}[change]
    assert [expected_text in message for message in messages] == [True, True]
    saved_paths = {*tmp_path.rglob("splat-cropped.ply"), *tmp_path.rglob("tour.json")}
    expected_paths = {tmp_path / "first/splat-cropped.ply", tmp_path / "first/camera_paths/tour.json"}
    assert saved_paths == (expected_paths if change == "restart" else set())


def test_first_vertex_convention_is_selected_where_available(visit, tmp_path):
    extension_stub = """
        const { getExtension } = WebGL2RenderingContext.prototype;
        const extension = { FIRST_VERTEX_CONVENTION_WEBGL: 0x8e4d };
        extension.provokingVertexWEBGL = (mode) => (window.mode = mode);
        WebGL2RenderingContext.prototype.getExtension = function (name) {
            return name === "WEBGL_provoking_vertex" ? extension : getExtension.call(this, name);
        };
    """
    page = visit(write_result(tmp_path, needles(5)) / "splat.ply", before=extension_stub)
    assert page.evaluate("window.mode") == 0x8E4D
