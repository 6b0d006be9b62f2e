"""Agreement between the processes of one run. Every rank must make these calls, and in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed
from nerfstudio.utils import comms

from macsplat_ns.errors import InputError


def gather[T](own: list[T]) -> list[T]:
    """Every rank's items, in the order of the ranks."""
    if comms.get_world_size() == 1:
        return own
    parts: list[Any] = [None] * comms.get_world_size()
    torch.distributed.all_gather_object(parts, own)
    return [item for part in parts for item in part]


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails on one rank it fails on all, so that none is left waiting."""
    errors = []
    try:
        yield
    except (InputError, OSError) as error:
        errors.append(error)
    if errors := gather(errors):
        raise errors[0]
