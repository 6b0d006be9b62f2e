"""COLMAP's mapper, as a program of its own. On macOS pycolmap aborts beside torch, so nothing here imports torch.

It reads a problem from the folder that it is given, and writes the models there. It prints a line for each pair that
it verifies, and then for each photo that it places.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap

# In pixels of photos that are 640 long.
MATCH_ERROR, POINT_ERROR, POSE_ERROR = 2.0, 2.0, 6.0
MIN_MODEL_SIZE = 3


def main(folder: Path) -> None:
    pycolmap.logging.minloglevel = 3
    pycolmap.set_random_seed(0)
    problem, database = json.loads((folder / "problem.json").read_text()), folder / "database.db"
    _write_database(database, problem, np.load(folder / "matches.npz"))
    models = pycolmap.incremental_mapping(
        database, folder, folder, _options(problem), next_image_callback=lambda: print(flush=True)
    )
    found = [
        [
            {
                "index": number - 1,
                "world_from_camera": model.images[number].cam_from_world().inverse().matrix().tolist(),
                "params": model.cameras[model.images[number].camera_id].params.tolist(),
            }
            for number in sorted(model.reg_image_ids())
        ]
        for model in models.values()
        if model.num_reg_images() >= MIN_MODEL_SIZE
    ]
    (folder / "models.json").write_text(json.dumps(found))


def _write_database(path: Path, problem: dict[str, Any], arrays: Any) -> None:
    """COLMAP numbers everything from 1."""
    cameras = [pycolmap.Camera(camera_id=number, **each) for number, each in enumerate(problem["cameras"], 1)]
    own_cameras = [cameras[index] for index in problem["camera_of_photo"]]
    keypoints = [arrays[f"{index}"] for index in range(len(own_cameras))]
    options = pycolmap.TwoViewGeometryOptions(detect_watermark=False)
    options.ransac.mergedict({"max_error": MATCH_ERROR, "min_num_trials": 30, "max_num_trials": 500, "random_seed": 0})
    with pycolmap.Database.open(path) as database, pycolmap.DatabaseTransaction(database):
        for camera in cameras:
            database.write_camera(camera, use_camera_id=True)
        for number, (camera, pixels) in enumerate(zip(own_cameras, keypoints, strict=True), 1):
            image = pycolmap.Image(name=str(number), camera_id=camera.camera_id, image_id=number)
            database.write_image(image, use_image_id=True)
            database.write_keypoints(number, pixels.astype(np.float32))
        for a, b in problem["pairs"]:
            sides = own_cameras[a], keypoints[a], own_cameras[b], keypoints[b]
            geometry = pycolmap.estimate_two_view_geometry(*sides, arrays[f"{a}_{b}"], options)
            database.write_two_view_geometry(a + 1, b + 1, geometry)
            print(flush=True)


def _options(problem: dict[str, Any]) -> pycolmap.IncrementalPipelineOptions:
    """Whole adjustments come ever more seldom, so that they cost a fixed multiple of the last. One thread repeats."""
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=1,
        random_seed=0,
        extract_colors=False,
        min_model_size=MIN_MODEL_SIZE,
        constant_cameras={number for number, each in enumerate(problem["cameras"], 1) if each["model"] == "PINHOLE"},
        ba_global_frames_ratio=1.5,
        ba_global_points_ratio=1.5,
        ba_global_max_refinements=2,
        ba_global_max_num_iterations=25,
        ba_global_function_tolerance=1e-5,
        ba_local_max_refinements=1,
        ba_local_max_num_iterations=10,
        ba_local_function_tolerance=1e-3,
    )
    options.mapper.mergedict({"filter_max_reproj_error": POINT_ERROR, "abs_pose_max_error": POSE_ERROR})
    return options


if __name__ == "__main__":
    main(Path(sys.argv[1]))
