import json
import subprocess
import sys
from http.client import HTTPConnection

import numpy as np
import pytest

from macsplat_ns.errors import InputError
from macsplat_ns.viewer.scene import Scene, Viewpoint, open_scene
from macsplat_ns.viewer.server import Server
from tests.viewer.results import cameras_around, needles, serving, write_result

BOX = json.dumps({"crop_center": [0, 0, 0], "crop_scale": [9, 9, 9]})


@pytest.fixture
def folder(tmp_path):
    return write_result(tmp_path / "result", needles(20))


def ask(server, path, body=None, **headers):
    headers = {"Splat_Id": server.splat_id} | headers
    connection = HTTPConnection(*server.server_address)
    connection.request("POST" if body else "GET", path, body, {k.replace("_", "-"): v for k, v in headers.items()})
    answer = connection.getresponse()
    return answer.status, answer.read()


def test_only_the_results_own_files_are_given_out(folder, tmp_path):
    (outside := tmp_path / "outside.png").write_text("private")
    (folder / "notes.txt").write_text("private")
    (folder / "link.png").symlink_to(outside)
    document = json.loads((folder / "transforms.json").read_text())
    names = ("../outside.png", str(outside), "link.png", "notes.txt", "absent.png")
    document["frames"][1:] = [document["frames"][0] | {"file_path": name} for name in names]
    (folder / "transforms.json").write_text(json.dumps(document))
    with serving(folder / "splat.ply") as server:
        assert ask(server, "/photos/0") == (200, (folder / "images/private_0.png").read_bytes())
        for path in (*(f"/photos/{n}" for n in (-1, *range(1, 7))), "/notes.txt", "/../outside.png", "/blocks/2"):
            assert ask(server, path)[0] == 404


def test_only_our_own_page_on_loopback_is_answered(folder):
    with serving(folder / "splat.ply") as server:
        assert server.server_address[0] == "127.0.0.1"
        assert ask(server, "/", Host="localhost:8000")[0] == ask(server, "/blocks/0", Host="[::1]")[0] == 200
        for host in ("site.example", "127.0.0.1.site.example", "localhost:1@site.example", ""):
            assert ask(server, "/", Host=host)[0] == ask(server, "/photos/0", Host=host)[0] == 403
            assert ask(server, "/crop", BOX, Host=host, Origin=f"http://{host}")[0] == 403
        for site in ("cross-site", "same-site"):
            assert ask(server, "/photos/0", Sec_Fetch_Site=site)[0] == 403
            assert ask(server, "/", Sec_Fetch_Site=site, Sec_Fetch_Dest="document")[0] == 200  # a link
        for origin in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "http://site.example"}):
            assert ask(server, "/crop", BOX, **origin)[0] == 403
        assert not list(folder.glob("*cropped*"))
        assert ask(server, "/crop", BOX, Origin=server.address)[0] == 200 and list(folder.glob("*cropped.ply"))


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [("/crop", BOX.replace("9", "0"), "holds no Gaussians"), ("/crop", "null", "be read"), ("/path", "{", "be read")],
)
def test_what_cannot_be_saved_is_explained(folder, path, body, message):
    before = set(folder.iterdir())
    with serving(folder / "splat.ply") as server:
        status, answer = ask(server, path, body, Origin=server.address)
    assert status == 400 and message in json.loads(answer)["message"] and set(folder.iterdir()) == before


def test_a_taken_port_gives_way_to_another(folder):
    with serving(folder / "splat.ply") as first, Server(first.scene, first.server_address[1]) as second:
        assert second.address != first.address


def test_viewing_imports_neither_torch_nor_nerfstudio(folder):
    code = f"""
import sys, urllib.request, threading
from macsplat_ns.cli import main
from macsplat_ns.viewer.server import Server
def serve_once(server):
    threading.Thread(target=server.handle_request).start()
    assert b"<canvas" in urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(server.address).read()
Server.serve_forever = serve_once
main(["view", {str(folder)!r}, "--port", "0", "--no-browser"])
assert not {{"torch", "nerfstudio"}} & sys.modules.keys()
"""
    assert b"http://127.0.0.1:" in subprocess.check_output([sys.executable, "-c", code])


def test_another_programs_cameras_are_passed_over_and_damaged_ones_named(folder):
    document = json.loads((path := folder / "transforms.json").read_text())
    path.write_text(json.dumps({"frames": document["frames"]}))
    assert not open_scene(folder / "splat.ply").viewpoints
    path.write_text(json.dumps(document | {"frames": [{}]}))
    with pytest.raises(InputError, match=r"transforms\.json is not as"):
        open_scene(folder / "splat.ply")


@pytest.mark.parametrize("down", [(0, 1, 0), (0, 0, -1), (0.6, 0.8, 0)])
def test_down_is_found_in_any_frame(folder, down):
    scene, down = open_scene(folder / "splat.ply"), np.array(down, float)
    right = np.cross(down, [0, 0, 1] if down[1] else [0, 1, 0])
    turn = np.stack([right, down, np.cross(right, down)], 1)
    matrices = (turn @ camera.world_from_camera[:3].numpy() for camera in cameras_around())
    viewpoints = tuple(Viewpoint(matrix, {}, None) for matrix in matrices)
    found = Scene(scene.splat, "", scene.rows, [], viewpoints).down
    assert found @ down > (0.99 if down[0] else 0.9999)


def test_requests_for_another_splat_are_refused(folder):
    with serving(folder / "splat.ply") as server:
        for path, body in (("/blocks/0", None), ("/photos/0", None), ("/crop", BOX)):
            assert ask(server, path, body, Origin=server.address, Splat_Id="other")[0] == 409
    assert not list(folder.glob("*cropped*"))
