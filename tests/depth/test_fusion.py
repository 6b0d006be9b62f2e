from dataclasses import replace

import pytest
import torch

from macsplat_ns.depth.fusion import FusionOptions, fuse_depth
from macsplat_ns.geometry.gaussians import concatenate
from macsplat_ns.render.renderer import render
from tests.reconstruction.walls import PATCH, create_depth_map, create_gaussian_map, create_wall_view, override_depth


def create_input(x=0.0, confidence=1.0, **camera_options):
    view = create_wall_view(x, **camera_options)
    return view, create_depth_map(view, confidence)


def create_input_with_patch(depth, confidence, region=PATCH):
    """Return a view of the wall in which `region` is a black object at `depth`."""
    view, depth_map = create_input()
    view.image[region] = 0
    return view, override_depth(depth_map, depth, confidence, region)


def compute_kept_masks(*inputs, views_per_surface=2):
    views, depth_maps = (dict(enumerate(column)) for column in zip(*inputs, strict=True))
    fused = fuse_depth(depth_maps, views, FusionOptions(views_per_surface=views_per_surface))
    return [depth_map.confidence > 0 for depth_map in fused.values()]


@pytest.mark.parametrize(("views_per_surface", "spacing"), [(1, 0.0625), (2, 0.02)])
def test_duplicates_are_removed_without_leaving_holes(views_per_surface, spacing):
    inputs = [create_input(spacing * index, confidence=1 - 0.01 * index) for index in range(8)]
    masks = compute_kept_masks(*inputs, views_per_surface=views_per_surface)
    scene = concatenate([create_gaussian_map(*each)[mask] for each, mask in zip(inputs, masks, strict=True)])
    assert all(render(scene, view.camera).alpha.min() > 0.6 for view, _ in inputs)
    assert len(scene.means) < {1: 1.5, 2: 2.3}[views_per_surface] * 32 * 32


def test_views_of_different_surfaces_keep_every_pixel():
    masks = compute_kept_masks(create_input(0.0), create_input(3.0, size=(48, 32)), create_input(6.0, confidence=0.02))
    assert all(mask.all() for mask in masks)


def test_a_close_up_takes_precedence_over_wider_views():
    wide_inputs = [create_input(x) for x in (0.0, 0.1, -0.1)]
    assert compute_kept_masks(*wide_inputs, create_input(focal=96.0, confidence=0.3))[-1].all()
    close_mask, wide_mask = compute_kept_masks(create_input(focal=96.0), create_input(0.1), views_per_surface=1)
    assert close_mask.all()
    assert not wide_mask[14:18, 12:16].any()


def test_a_floater_in_the_free_space_of_two_views_is_removed():
    mask = compute_kept_masks(create_input_with_patch(1.5, 1.0), create_input(0.1, 0.9), create_input(-0.1))[0]
    assert not mask[PATCH].any()


def test_a_thin_verified_object_is_kept_although_other_views_gave_it_the_walls_depth():
    pole = slice(None), slice(16, 17)
    others = [create_input(x) for x in (0.125, -0.125)]
    for (view, _), column in zip(others, (12, 20), strict=True):
        view.image[:, column] = 0
    assert compute_kept_masks(create_input_with_patch(1.0, 1.0, pole), *others)[0][pole].all()
    assert not compute_kept_masks(create_input_with_patch(1.0, 0.02, pole), *others)[0][pole].any()


@pytest.mark.parametrize("confidence", [0.02, 1.0])
def test_one_view_does_not_outvote_verified_depth(confidence):
    assert compute_kept_masks(create_input_with_patch(1.5, 1.0), create_input(0.1, confidence))[0][PATCH].all()


@pytest.mark.parametrize("depth", [1.5, 3.0])
def test_unverified_depth_is_removed_where_another_view_verified_the_surface(depth):
    view, depth_map = create_input()
    unverified_mask, verified_mask = compute_kept_masks(
        (view, override_depth(depth_map, depth, 0.02)), create_input(0.1)
    )
    assert not unverified_mask[PATCH].any()
    assert verified_mask.all()


def test_a_fully_masked_view_removes_nothing():
    view, depth_map = create_input(0.1, confidence=0.0, focal=64.0)
    kept_mask, masked_mask = compute_kept_masks(
        create_input(confidence=0.02), (replace(view, valid=torch.zeros_like(view.valid)), depth_map)
    )
    assert kept_mask.all()
    assert not masked_mask.any()
