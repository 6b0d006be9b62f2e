"""Remembering what a frozen part made of an input, since a small data set shows the same ones again and again."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from macsplat_ns.geometry.views import View


def digest(*tensors: Tensor) -> bytes:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(repr(tensor.shape).encode())
        hashed.update(tensor.detach().cpu().contiguous().numpy().data)
    return hashed.digest()


class Memo:
    """Holds tensors, or tuples of them. It forgets what was used longest ago, to stay within its size."""

    def __init__(self, megabytes: int) -> None:
        self._spare = megabytes << 20
        self._results: OrderedDict[bytes, Any] = OrderedDict()

    def recall[T](self, key: bytes, compute: Callable[[], T]) -> T:
        if (result := self._results.pop(key, None)) is None:
            result = compute()
            self._spare -= _size(result)
        self._results[key] = result
        while self._spare < 0:
            self._spare += _size(self._results.popitem(last=False)[1])
        return result

    def recall_for_views[T](
        self, views: Sequence[View], compute: Callable[[tuple[View, ...]], tuple[T, ...]]
    ) -> tuple[T, ...]:
        """A result for each view, computed on the CPU. The views' order changes nothing."""
        keys = [digest(v.image) + digest(v.valid, v.camera.world_from_camera, v.camera.intrinsics) for v in views]
        order = sorted(range(len(views)), key=keys.__getitem__)
        found = self.recall(b"".join(sorted(keys)), lambda: compute(tuple(views[index].to("cpu") for index in order)))
        found = tree_map(lambda values: values.to(views[0].image.device), found)
        return tuple(found[order.index(index)] for index in range(len(views)))


def _size(result: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(result))
