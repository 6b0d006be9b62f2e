from dataclasses import replace

import torch

from macsplat_ns.geometry.gaussians import concatenate
from macsplat_ns.geometry.maps import sample_nearest
from macsplat_ns.network.backdrop import backdrop
from macsplat_ns.render.renderer import render


def test_it_lies_behind_every_surface_that_a_photo_sees(small_sample):
    means = concatenate(backdrop(small_sample.context, sh_count=1)).means
    for view in small_sample.context:
        pixels, depth = view.camera.project(means)
        inside = view.camera.contains(pixels, depth) & sample_nearest(view.valid, pixels)
        assert inside.sum() > 50 and (depth > sample_nearest(view.depth, pixels))[inside].all()


def test_it_shows_the_background_behind_an_object_and_past_the_edge(small_sample):
    view = small_sample.context[0]
    image, depth = torch.tensor([0.1, 0.2, 0.9]).repeat(64, 64, 1), torch.full((64, 64), 4.0)
    image[25:40, 25:40], depth[25:40, 25:40] = torch.tensor([1.0, 0, 0]), 1.0
    view = replace(view, image=image, depth=depth, valid=torch.ones_like(view.valid))
    shown = render(backdrop([view], sh_count=4)[0], view.camera.cropped(-4.0, -4.0, (72, 72)))
    assert shown.alpha.min() > 0.5
    assert (shown.colour / shown.alpha[..., None] - image[0, 0]).abs().max() < 0.02


def test_masked_parts_stay_empty(small_sample):
    view = small_sample.context[0]
    left = torch.arange(64).expand(64, 64) < 30
    alpha = render(backdrop([replace(view, valid=left)], sh_count=1)[0], view.camera).alpha
    assert alpha[:, :20].mean() > 0.5 and alpha[:, 44:].max() < 0.02


def test_padding_does_not_stop_it_at_the_edge(small_sample):
    view = small_sample.context[0]
    padded = torch.zeros_like(view.valid)
    padded[6:-6] = True
    above = view.camera.cropped(-4.0, 0.0, (4, 64))
    assert render(backdrop([replace(view, valid=padded)], sh_count=1)[0], above).alpha.mean() > 0.5
