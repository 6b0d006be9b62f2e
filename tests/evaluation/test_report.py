import numpy as np
import pytest
import torch
from nerfstudio.utils.colormaps import apply_depth_colormap

from macsplat_ns.evaluation.report.chart import lay_out
from macsplat_ns.evaluation.report.page import pick
from macsplat_ns.formats.pictures import depth_picture


@pytest.mark.parametrize(
    ("psnrs", "titles"),
    [
        ([20.0], [(0, "Best")]),
        ([20.0, 25.0], [(1, "Best"), (0, "Worst")]),
        ([20.0, 25.0, 10.0], [(1, "Best"), (0, "Median"), (2, "Worst")]),
        ([20.0, 25.0, 10.0, 11.0], [(1, "Best"), (0, "Rank 2 of 4"), (2, "Worst")]),
    ],
)
def test_only_the_median_is_called_so(psnrs, titles):
    assert list(pick(psnrs).items()) == titles


def test_a_line_needs_two_tenths_of_overlap():
    def means(*overlaps):
        return lay_out([{"overlap": overlap, "psnr": 20.0} for overlap in overlaps]).means

    assert not means(0.91, 0.95) and len(means(0.5, 0.91, 0.95)) == 2


def test_near_is_blue_as_in_nerfstudios_viewer():
    depth = torch.linspace(1, 2, 10)[None]
    for colours in (np.asarray(depth_picture(depth)), apply_depth_colormap(depth[..., None]).numpy()):
        assert (colours[0, 1].argmax(), colours[0, -1].argmax()) == (2, 0)
