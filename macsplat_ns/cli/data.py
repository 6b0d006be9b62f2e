"""Commands for data sets."""

from pathlib import Path

from macsplat_ns.errors import InputError
from macsplat_ns.network.settings import check_image_size
from macsplat_ns.slurm import own_share


def prepare(data: Path, image_size: int = 512) -> None:
    """Measure overlap, undistort photos and render depth now, so that training need not. Run it again to resume.

    The jobs of a Slurm array share the scenes among them.

    Args:
        data: A data set's root, a folder of scenes, or one scene. It is only read: the results go to the user's
            cache folder, or to $MACSPLAT_CACHE.
        image_size: The side of the views to store: 512 for mac-splat, and 256 for mac-splat-lite.
    """
    from macsplat_ns.data.cache import cache_root
    from macsplat_ns.data.datasets import find_scenes
    from macsplat_ns.data.preparation import prepare_scene

    check_image_size(image_size)
    found, skipped, stored_bytes, bad_frames = find_scenes(data), [], 0, 0
    everything = found.held_out + found.training or found.sources
    if len(sources := own_share(everything)) < len(everything):
        print(f"This job of the array takes {len(sources)} of the {len(everything)} scenes.")
    for place, source in enumerate(sources, 1):
        print(f"[{place}/{len(sources)}] {source.name}", flush=True)
        try:
            prepared = prepare_scene(source, image_size)
        except InputError as error:
            skipped.append(source.name)
            print(f"  Skipped: {error}")
            continue
        stored_bytes, bad_frames = stored_bytes + prepared.stored_bytes, bad_frames + len(prepared.faults)
        print(f"  {prepared.frames} frames, {prepared.usable_frames} in pairs.", *prepared.faults, sep="\n  ")
    print(
        f"Prepared {len(sources) - len(skipped)} of {len(sources)} scenes: "
        f"{stored_bytes / 1e6:,.1f} MB in {cache_root()}"
    )
    if bad_frames:
        print(f"Frames that cannot be read: {bad_frames}")
    if skipped:
        print(f"Skipped {len(skipped)}: {', '.join(skipped)}")
    if skipped and len(skipped) == len(sources):
        raise InputError(f"No scene in {data} could be prepared.")


def rooms(output: Path, count: int = 10, seed: int = 0, fisheye: bool = False, varied: bool = False) -> None:
    """Generate procedural rooms with exact depth, in ScanNet++'s layout, to train on.

    Args:
        output: A new folder.
        count: How many rooms. About one in five is held out.
        seed: The same seed gives the same rooms.
        fisheye: Write fisheye photos and a mesh, as the official download has, and not pinhole photos and depth.
        varied: Write eight square photos each of rooms, studios and outdoor places, with all sorts of lenses and
            exposures. The shipped weights were trained on these.
    """
    from macsplat_ns.data.rooms import write_rooms

    if varied:
        write_rooms(output, count, seed, frames=8, size=(256, 256), fisheye=fisheye, varied=True)
    else:
        write_rooms(output, count, seed, fisheye=fisheye)
    print(f"Wrote {count} rooms to {output}")


COMMANDS = {"prepare": prepare, "rooms": rooms}
