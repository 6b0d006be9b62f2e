import av
import numpy as np
import pytest
from PIL import Image

from macsplat_ns.formats.video import write_video


@pytest.mark.parametrize("size", [(64, 48), (63, 47)])
def test_colours_are_encoded_as_bt709_and_tagged_so(tmp_path, size):
    write_video(tmp_path / "a.mp4", [Image.new("RGB", size, (40, 200, 60))] * 2)
    with av.open(str(tmp_path / "a.mp4")) as video:
        frame, context = next(video.decode()), video.streams.video[0].codec_context
        tags = context.colorspace, context.color_primaries, context.color_trc, context.color_range
    y, cb, cr = (np.frombuffer(plane, np.uint8)[0].item() for plane in frame.planes)
    y, cb, cr = (y - 16) / 219, (cb - 128) / 224, (cr - 128) / 224
    played = 255 * np.array([y + 1.5748 * cr, y - 0.1873 * cb - 0.4681 * cr, y + 1.8556 * cb])
    assert played == pytest.approx([40, 200, 60], abs=3)
    assert tags == (1, 1, 1, 1)
