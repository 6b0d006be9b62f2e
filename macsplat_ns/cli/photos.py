"""Commands for a user's own photos."""

import os
import shlex
import sys
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread

import macsplat_ns
from macsplat_ns.errors import InputError
from macsplat_ns.network.settings import Method
from macsplat_ns.reconstruction.names import PREVIEW_FILE, SPLAT_FILE, Export, Quality, find_splat

UNIT_DESCRIPTIONS = {
    ("given", "baseline"): "in the units of --baseline",
    ("given", "cameras"): "in the units of the given cameras",
    ("metres", "cameras"): "in metres, as the camera file states",
    ("metres", "depth"): "in metres, by your depth maps",
    ("metres", "gps"): "in metres, by GPS",
    ("metres", "network"): "in metres, as the network estimates them",
    ("arbitrary", None): "in arbitrary units (--baseline sets real ones)",
}


def reconstruct(
    photos: list[Path],
    /,
    output: Path,
    method: Method | None = None,
    quality: Quality = "normal",
    refine: int | None = None,
    max_gaussians: int | None = None,
    cameras: Path | None = None,
    intrinsics: tuple[float, ...] = (),
    baseline: float | None = None,
    export: tuple[Export, ...] = (),
    view: bool = False,
    overwrite: bool = False,
    weights: Path | None = None,
    load_config: Path | None = None,
    semantics: str | None = None,
    device: str = "auto",
) -> None:
    """Turn 2 to 500 photos, or a video, into a Gaussian splat. Their cameras need not be known.

    Args:
        photos: The photos or videos, or their folder. A transforms.json or a COLMAP model in that folder is used.
        output: The folder for splat.ply, transforms.json, preview.jpg and copies of the photos.
        method: None is mac-splat-lite, whose weights are in this package, unless --weights or --load-config is given.
            mac-splat downloads Splatt3R's non-commercial weights.
        quality: draft is quick, normal is sharp on a 1080p screen, and best takes about four times as long.
        refine: Steps of optimisation against the photos. 0 is the paper's single pass; None leaves it to --quality.
        max_gaussians: The limit on the number of Gaussians. None follows --quality and the photos' detail.
        cameras: A transforms.json or a COLMAP project that holds these photos' cameras, and perhaps others.
        intrinsics: FX FY CX CY in pixels of the upright photos: once for all of them, or once for each.
        baseline: The distance between the first two cameras, which sets the units.
        export: What else to write.
        view: Open the result in the browser.
        overwrite: Replace an earlier result in the output folder. Files that you made or edited are never replaced.
        weights: A local Splatt3R checkpoint, or a file from `mac-splat export-weights`.
        load_config: Use this config.yml's training run. If its Splatt3R file has moved, --weights says where to.
        semantics: A local copy of the DINO weights.
        device: cpu, cuda, cuda:NUMBER or mps. auto is the GPU if it works.
    """
    from macsplat_ns.reconstruction.saving import check_output

    check_output(output, export, overwrite, photos, cameras)
    create_scene = partial(
        macsplat_ns.reconstruct,
        photos,
        method,
        quality=quality,
        refine=refine,
        max_gaussians=max_gaussians,
        cameras=cameras,
        intrinsics=intrinsics or None,
        baseline=baseline,
        weights=weights,
        load_config=load_config,
        semantics=semantics,
        device=device,
    )
    _create_and_save(create_scene, output, export, overwrite)
    if view:
        view_result(output)


def refine_result(
    result: Path,
    /,
    output: Path,
    quality: Quality = "normal",
    steps: int | None = None,
    max_gaussians: int | None = None,
    export: tuple[Export, ...] = (),
    overwrite: bool = False,
    device: str = "auto",
) -> None:
    """Optimize a saved result further against its photos, and write a new one. Ctrl-C saves it as it then is.

    Args:
        result: A folder that `mac-splat reconstruct` or `refine` wrote, with any release.
        output: Another folder, for the new result.
        quality: Sets the size of the photos and the number of steps, as for reconstruct.
        steps: The number of steps. None leaves it to --quality.
        max_gaussians: The limit on the number of Gaussians. None keeps about as many as there are.
        export: What else to write.
        overwrite: Replace an earlier result in the output folder. Files that you made or edited are never replaced.
        device: cpu, cuda, cuda:NUMBER or mps. auto is the GPU if it works.
    """
    from macsplat_ns.reconstruction.saving import check_output

    if output.resolve() == result.resolve():
        raise InputError(f"--output {output} is the result itself, which refine leaves unchanged. Name another folder.")
    check_output(output, export, overwrite, [result])
    options = {"quality": quality, "steps": steps, "max_gaussians": max_gaussians, "device": device}
    _create_and_save(partial(macsplat_ns.refine, result, **options), output, export, overwrite)


def _create_and_save(
    create_scene: Callable[[], "macsplat_ns.Reconstruction"], output: Path, export: tuple[Export, ...], overwrite: bool
) -> None:
    """Save the scene and describe it, even if Ctrl-C ends its optimization. The exit status is then Ctrl-C's."""
    from macsplat_ns.jit import compiling_ahead

    is_interrupted = False
    try:
        with compiling_ahead("macsplat_ns.optimization.warm_up"):
            scene = create_scene()
    except macsplat_ns.OptimizationInterrupted as interruption:
        scene = interruption.reconstruction
        is_interrupted = True
    scene.save(output, export, overwrite)
    used = f"{len(scene.frames)} of {len(scene.frames) + len(scene.unplaced)}" if scene.unplaced else len(scene.frames)
    units = UNIT_DESCRIPTIONS.get((scene.units, scene.scale_source), "in the units of the earlier result")
    print(f"Made {len(scene.gaussians.means):,} Gaussians from {used} photos, {units}.")
    if scene.report:
        print(scene.report.format_summary())
    print(f"Wrote {output / SPLAT_FILE}, with a picture of it in {PREVIEW_FILE}.")
    if is_interrupted:
        print(f"Optimization was interrupted. To continue it: mac-splat refine {shlex.quote(str(output))} --output NEW")
        raise KeyboardInterrupt


def render(
    result: Path, /, cameras: Path, output: Path, video: bool = False, overwrite: bool = False, device: str = "auto"
) -> None:
    """Render a reconstruction from the cameras in a file.

    Args:
        result: A folder that `mac-splat reconstruct` wrote, or a splat's .ply.
        cameras: A transforms.json in the splat's frame, or a camera path saved in the viewer.
        output: Another folder, for one numbered PNG a camera.
        video: Write them as one video instead.
        overwrite: Replace earlier renders in the output folder.
        device: cpu, cuda, cuda:NUMBER or mps. auto is the GPU if it works.
    """
    from macsplat_ns.reconstruction.rendering import render_camera_file

    count = render_camera_file(find_splat(result), cameras, output, video, overwrite, device)
    print(f"Rendered {count} views into {output}")


def export_result(
    result: Path,
    formats: tuple[Export, ...] = ("html",),
    /,
    video_size: tuple[int, int] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a saved splat in other formats, beside it. html is one file that shows it in any browser, offline.

    Args:
        result: A folder that `mac-splat reconstruct` wrote, or for html, spz and sog any splat's .ply.
        formats: What to write.
        video_size: WIDTH HEIGHT of the video. None is 1920 1080, or 1080 1920 for portrait photos.
        overwrite: Replace earlier exports in these formats. Files that you made or edited are never replaced.
    """
    from macsplat_ns.reconstruction.saving import export_saved

    size = video_size and (video_size[1], video_size[0])
    for path in export_saved(find_splat(result), formats, size, overwrite):
        print(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB)" if path.is_file() else f"Wrote {path}")


def view_result(result: Path, /, port: int = 7007, browser: bool = True) -> None:
    """Show a splat in the browser, to this computer only. There you can crop it, and make a camera path.

    Args:
        result: A folder that `mac-splat reconstruct` wrote, or any splat's .ply.
        port: If it is taken, another is chosen.
        browser: Open the page, and not only print its address.
    """
    from macsplat_ns.viewer.scene import open_scene
    from macsplat_ns.viewer.server import Server

    with Server(open_scene(find_splat(result)), port) as server, suppress(KeyboardInterrupt):
        print(f"Showing {result} at {server.address}. Ctrl-C stops the viewer.", flush=True)
        # With no screen, a text browser would take over the terminal.
        if browser and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()):
            Thread(target=webbrowser.open, args=[server.address], daemon=True).start()  # it may wait for the browser
        server.serve_forever()


COMMANDS = {
    "reconstruct": reconstruct,
    "refine": refine_result,
    "view": view_result,
    "export": export_result,
    "render": render,
}
