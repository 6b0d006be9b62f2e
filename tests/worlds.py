"""Moving a sample to another world frame."""

from dataclasses import replace

import roma
import torch

from macsplat_ns.geometry.transforms import Similarity


def random_similarity(scale=1.0):
    return Similarity(roma.random_rotmat(), torch.randn(3), scale)


def moved_sample(sample, new_from_old):
    def move(view):
        depth = None if view.depth is None else new_from_old.scale * view.depth
        return replace(view, camera=new_from_old.camera(view.camera), depth=depth)

    return replace(sample, context=tuple(map(move, sample.context)), targets=tuple(map(move, sample.targets)))


def without_depth(sample):
    context, targets = (tuple(replace(v, depth=None) for v in views) for views in (sample.context, sample.targets))
    return replace(sample, context=context, targets=targets)
