"""Small videos in pixelSplat's chunks. Frame n is a plain grey of 4n, from a camera that moves sideways."""

import io
import json

import torch
from PIL import Image


def video_entry(key, frames=60, focal=0.9):
    images = []
    for number in range(frames):
        Image.new("L", (64, 36), 4 * number % 256).save(file := io.BytesIO(), "JPEG")
        images.append(torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8))
    rows = [[focal, focal * 64 / 36, 0.5, 0.5, 0, 0, 1, 0, 0, -n / 100, 0, 1, 0, 0, 0, 0, 1, 0] for n in range(frames)]
    return {
        "key": key,
        "url": "",
        "timestamps": torch.arange(frames) * 33_366,
        "cameras": torch.tensor(rows),
        "images": images,
    }


def write_video_chunks(root, frames=60, **parts):
    for part, keys in parts.items():
        if keys:
            (root / part).mkdir()
            torch.save([video_entry(key, frames) for key in keys], root / part / "000000.torch")
            (root / part / "index.json").write_text(json.dumps(dict.fromkeys(keys, "000000.torch")))
    return root
