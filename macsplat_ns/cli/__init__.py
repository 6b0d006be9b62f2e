"""The `mac-splat` command: arguments and messages only. Heavy imports wait, so that --help answers at once."""

import atexit
import gc
import io
import os
import re
import sys
import warnings
from pathlib import Path

import tyro

from macsplat_ns.cli import data, doctor, evaluation, photos, weights
from macsplat_ns.errors import InputError, exit_on_input_error
from macsplat_ns.signals import exit_on_termination


@exit_on_input_error()
@exit_on_termination()
def main(arguments: list[str] | None = None) -> None:
    commands = photos.COMMANDS | evaluation.COMMANDS | data.COMMANDS | weights.COMMANDS | doctor.COMMANDS
    arguments = [at_home(argument) for argument in (sys.argv[1:] if arguments is None else arguments)]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "`torch.jit.script` is (deprecated|not supported)")  # nerfstudio uses it
    # Imports make 400,000 objects that live to the end. Walking them again and again, and at exit, takes seconds.
    gc.set_threshold(200_000)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or page faults take a quarter of the time of large tensors
    atexit.register(skip_final_collection)
    try:
        tyro.extras.subcommand_cli_from_dict(commands, args=arguments, description="Gaussian splats from a few photos.")
    except OSError as error:  # such as a full disk or a read-only folder
        raise InputError(str(error)) from error


def skip_final_collection() -> None:
    """Freeze all objects before exit, unless triton is loaded: its bindings would report them as leaks on stderr."""
    if "triton" not in sys.modules:
        gc.freeze()


def at_home(argument: str) -> str:
    """Shells leave the ~ of --output=~/splat alone, and a folder called ~ is dangerous to delete."""
    return re.sub(r"^([\w.-]+=)?~(?=/|$)", lambda found: (found[1] or "") + str(Path.home()), argument)
