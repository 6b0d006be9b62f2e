"""Choosing the device that the networks run on."""

import logging
import warnings
from functools import cache
from typing import Literal

import torch

from macsplat_ns.errors import InputError

log = logging.getLogger(__name__)


def choose_device(asked: torch.device | str = "auto") -> torch.device:
    """`auto` is the GPU if it works, and else the CPU. A device that was asked for by name must work."""
    if asked == "auto":
        return working_or_cpu(usual_device_type())
    if fault := device_fault(asked):
        raise InputError(f"The device {asked} cannot be used: {fault}.")
    return torch.device(asked)


def usual_device_type() -> Literal["cuda", "mps", "cpu"]:
    """Without starting the device, which takes seconds."""
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


@cache  # so that it is said once
def working_or_cpu(device: torch.device | str) -> torch.device:
    if fault := device_fault(device):
        log.warning("Running on the CPU, which is slower: %s.", fault)
        return torch.device("cpu")
    return torch.device(device)


def device_fault(name: torch.device | str) -> str | None:
    """Why nothing can be computed there. PyTorch calls a card available even if it has no code for it."""
    try:
        device = torch.device(name)
    except RuntimeError:
        return "choose auto, cpu, cuda, cuda:NUMBER or mps"
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch's own takes a dozen lines
            (torch.ones(1, device=device) + 1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        if "no kernel image" in str(error):
            return (
                f"PyTorch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)}, so install one "
                "that has (for cards older than the GTX 16 series, one for CUDA 12.6)"
            )
        return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    return None
