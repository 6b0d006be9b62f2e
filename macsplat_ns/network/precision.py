"""Lower precision for the frozen transformers on CUDA. It would be too coarse for camera geometry."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

TOLERANCE = 0.01
MIN_SHARE_WITHIN = 0.99  # a point at the camera's centre has no relative precision to lose

Judged = Callable[[Any], Sequence[Float[Tensor, "..."]]]
"""From a module's output, the maps of vectors that half precision must not spoil."""

log = logging.getLogger(__name__)


@contextmanager
def tf32_products() -> Iterator[None]:
    """Let matrix products on CUDA use TF32, as MASt3R's authors do, if convolutions may, which is PyTorch's default."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@torch.no_grad()
def run_frozen(module: nn.Module, inputs: Any, judged: Judged) -> Any:
    """`module(inputs)`, for a tensor or a tuple of them.

    On CUDA the first call also records the module with float16 products, as a graph. If that agrees with float32, it
    serves all inputs of the same shapes. Without a graph float16 is slower than TF32, because launches are the limit.
    """
    with tf32_products():
        if _may_record(inputs):
            with _lock, torch.cuda.device_of(tree_leaves(inputs)[0]):
                if module not in _recordings:
                    _recordings[module] = _checked_recording(module, inputs, judged)
                if (recording := _recordings[module]) and recording.takes(inputs):
                    outputs = recording(inputs)
                    if torch.stack([output.sum() for output in tree_leaves(outputs)]).isfinite().all():
                        return outputs  # or else this input overflows, though the first did not
        return module(inputs)


class _Recording:
    def __init__(self, module: nn.Module, inputs: Any) -> None:
        self.weights = list(module.state_dict().values())  # the graph holds only their addresses
        self.inputs = tree_map(Tensor.clone, inputs)
        with torch.autocast(tree_leaves(inputs)[0].device.type, torch.float16, cache_enabled=False):
            self.replay, self.outputs = _capture(lambda: module(self.inputs))

    def takes(self, inputs: Any) -> bool:
        return _layout(inputs) == _layout(self.inputs)

    def __call__(self, inputs: Any) -> Any:
        tree_map(Tensor.copy_, self.inputs, inputs)
        self.replay()
        return tree_map(lambda output: output.to(torch.float32, copy=True), self.outputs)


_recordings: WeakKeyDictionary[nn.Module, _Recording | None] = WeakKeyDictionary()
_lock = threading.Lock()  # the viewer predicts from its own thread


def _checked_recording(module: nn.Module, inputs: Any, judged: Judged) -> _Recording | None:
    exact = judged(module(inputs))
    try:
        recording = _Recording(module, inputs)
    except RuntimeError as error:
        log.warning("%s stays in float32, because CUDA could not record it: %s", type(module).__name__, error)
        return None
    if all(map(_agrees, judged(recording(inputs)), exact)):
        return recording
    log.warning("%s stays in float32, because float16 moves its results by over 1%%.", type(module).__name__)
    return None


def _agrees(rough: Float[Tensor, "*batch length"], exact: Float[Tensor, "*batch length"]) -> bool:
    within = (rough - exact).norm(dim=-1) <= TOLERANCE * exact.norm(dim=-1)
    return bool(within.float().mean() >= MIN_SHARE_WITHIN)


def _may_record(inputs: Any) -> bool:
    """Switching TF32 off asks for exact results."""
    return tree_leaves(inputs)[0].is_cuda and torch.backends.cudnn.allow_tf32


def _capture(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """A function that repeats the work, and the tensors that it writes its results into."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # this also restores the caller's stream if the capture fails
        work()  # libraries set themselves up on first use, which a graph cannot hold
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = work()
    return graph.replay, outputs


def _layout(inputs: Any) -> list[tuple[torch.Size, torch.device]]:
    return [(tensor.shape, tensor.device) for tensor in tree_leaves(inputs)]
