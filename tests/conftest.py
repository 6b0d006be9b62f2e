import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from jaxtyping import install_import_hook

PACKAGE = Path(__file__).parents[1] / "macsplat_ns"

# Check every annotated shape at run time, except where numba or tyro must see the bare definitions.
install_import_hook(
    [
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for path in PACKAGE.rglob("*.py")
        if not {"plugin", "cli"} & set(path.relative_to(PACKAGE).parts) and not path.stem.endswith(("kernels", "jit"))
    ],
    "beartype.beartype",
)

settings.register_profile("seeded", max_examples=30, derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from macsplat_ns.render.gsplat_build import load_gsplat

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        load_gsplat(torch.device("cuda"), retry=False)  # or the CPU would render, and the test prove nothing


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MACSPLAT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def test_data():
    """Real photographs, the full-size golden and an independent renderer, which are not ours to distribute."""
    if "MACSPLAT_TEST_DATA" not in os.environ:
        pytest.skip("MACSPLAT_TEST_DATA is not set")
    return Path(os.environ["MACSPLAT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def rooms(tmp_path_factory):
    from macsplat_ns.data.rooms import write_rooms

    root = tmp_path_factory.mktemp("rooms")
    write_rooms(root, count=3, seed=0, frames=12, size=(96, 128))
    return root


@pytest.fixture(scope="session")
def room_selection(tmp_path_factory):
    """A pair and three targets, in a room sharp enough to be loaded at 256 px."""
    from macsplat_ns.data.datasets import read_splits
    from macsplat_ns.data.rooms import write_rooms
    from macsplat_ns.data.sampling import Sampler

    root = tmp_path_factory.mktemp("room")
    write_rooms(root, count=1, seed=1, frames=12, size=(256, 256))
    sampler = Sampler(read_splits(root), overlap=0.5)
    return sampler.previews(sampler.scene_names[0])[0]


@pytest.fixture(scope="session")
def small_sample(room_selection):
    from macsplat_ns.data.sampling import load_sample

    return load_sample(room_selection, 64)


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """Files that stand in for the weights that cannot be downloaded."""
    from tests.recipe import write_alexnet, write_dinov3, write_splatt3r

    root = tmp_path_factory.mktemp("weights")
    return SimpleNamespace(
        splatt3r=str(write_splatt3r(root / "splatt3r" / "tiny.ckpt")),
        dinov3=str(write_dinov3(root / "dinov3")),
        alexnet=str(write_alexnet(root / "alexnet.pth")),
    )


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory, rooms):
    """A folder with the frozen weights and the data that `tiny_config` names."""
    from tests.plugin.tiny_runs import write_stand_ins

    folder = tmp_path_factory.mktemp("stand_ins")
    write_stand_ins(folder)
    (folder / "rooms").symlink_to(rooms)
    return folder


@pytest.fixture(params=["mac-splat", "mac-splat-lite"])
def tiny_network(request, tiny_weights):
    """Each method's network, at a size and with a DINO that make it quick."""
    from macsplat_ns.network.building import build_network
    from macsplat_ns.network.settings import METHODS

    weights = tiny_weights.splatt3r if request.param == "mac-splat" else None
    changes = {"weights": weights, "fresh_head": True, "semantics": tiny_weights.dinov3, "semantics_size": 32}
    return build_network(replace(METHODS[request.param], image_size=64, sh_degree=1, **changes))


@pytest.fixture(scope="session")
def make_objective(tiny_weights):
    from macsplat_ns.objective.settings import ObjectiveSettings
    from macsplat_ns.objective.total import Objective

    return lambda **changes: Objective(ObjectiveSettings(lpips_weights=tiny_weights.alexnet, **changes))
