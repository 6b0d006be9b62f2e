"""A device that computes on the CPU and enforces a GPU's rules. Importing this changes PyTorch for the whole process.

Its tensors do not mix with the CPU's and have no NumPy view. Under `Rules(is_apple=True)` it also has no float64, and
none of the operators for which PyTorch's own table lists no MPS kernel.
"""

from functools import cache
from pathlib import Path

import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.standin.get_amp_supported_dtype = lambda: [torch.float16]
DEVICE, CPU, aten = torch.device("standin", 0), torch.device("cpu"), torch.ops.aten
TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if Rules.is_apple and held.dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        wrapper = cls._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        wrapper.held = held
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("A tensor on a GPU has no NumPy view.")
        return self.held.numpy(force=True)

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)


class Rules(TorchDispatchMode):
    is_apple, operators = False, set()

    def __init__(self, is_apple):
        super().__init__()
        Rules.is_apple, Rules.operators = is_apple, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    given = (*args, *kwargs.values())
    tensors = [x for each in given for x in (each if isinstance(each, list | tuple) else [each]) if torch.is_tensor(x)]
    is_there = any(isinstance(each, OnDevice) for each in tensors)
    ends_there = kwargs["device"].type == DEVICE.type if kwargs.get("device") else is_there
    if not is_there and not ends_there:
        return func(*args, **kwargs)
    check(func, args, kwargs, tensors, is_there)
    result = func(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))
    if func.overloadpacket is aten.copy_:
        return args[0]
    if not ends_there or not any(map(torch.is_tensor, tree_leaves(result))):
        return result
    wrapped = tree_map(lambda leaf: OnDevice(leaf) if torch.is_tensor(leaf) else leaf, result)
    return return_and_correct_aliasing(func, args, kwargs, wrapped)


def on_cpu(value):
    return value.held if isinstance(value, OnDevice) else CPU if isinstance(value, torch.device) else value


def check(func, args, kwargs, tensors, is_there):
    operator = func.overloadpacket
    Rules.operators.add(operator.__name__)
    may_mix = operator is aten.copy_ or (operator in TAKE_CPU_INDICES and isinstance(args[0], OnDevice))
    if is_there and not may_mix and any(each.ndim and not isinstance(each, OnDevice) for each in tensors):
        raise RuntimeError(f"{func} got tensors on two devices.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} got the CPU's generator.")
    if Rules.is_apple and kwargs.get("dtype") == torch.float64:
        raise TypeError("MPS has no float64, even on the way to the CPU.")
    if Rules.is_apple and func.name().removeprefix("aten::") in not_on_mps():
        raise NotImplementedError(f"MPS has no {func}.")
    is_pooling = operator is aten._adaptive_avg_pool2d
    if Rules.is_apple and is_pooling and any(old % new for old, new in zip(args[0].shape[-2:], args[1], strict=True)):
        raise RuntimeError("MPS pools only by whole factors.")


@cache
def not_on_mps():
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_bytes(), yaml.CSafeLoader)}
    missing = set()
    for name, entry in entries.items():
        delegate = entries.get(entry.get("structured_delegate"), {})
        kernels = ", ".join([*entry.get("dispatch", {}), *delegate.get("dispatch", {})]).split(", ")
        if "CPU" in kernels and not any(each == "MPS" or each.startswith("Composite") for each in kernels):
            missing.add(name)
    return missing


# torch.tensor(..., device=...) goes round the mode, and needs these two.
@torch.library.impl("aten::empty_strided", "privateuseone")
def _empty_strided(size, stride, *, dtype=None, **_):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::_copy_from", "privateuseone")
def _copy_from(source, target, non_blocking=False):
    on_cpu(target).copy_(on_cpu(source))
    return target
