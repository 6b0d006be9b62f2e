"""The exceptions that users are meant to read."""

import errno
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Something that the user can mend. The message names the file or flag, the cause and the fix."""


class SampleError(InputError):
    """A fault of these photos alone, such as a damaged file or a pair with no baseline. Only this may be skipped."""


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """For commands: end with the message alone, and no traceback. It also serves as a decorator."""
    try:
        yield
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None


@contextmanager
def report_full_temporary_directory() -> Iterator[None]:
    """Name the temporary directory if a block that writes only there runs out of space. Also usable as a decorator."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # numpy's short writes and the failures of subprocesses carry no errno.
        directory = tempfile.gettempdir()
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or shutil.disk_usage(directory).free < 2**20:
            raise InputError(
                f"The temporary directory {directory} is full. Free some space, or set TMPDIR to another directory."
            ) from error
        raise


@contextmanager
def with_short_flags() -> Iterator[None]:
    """Errors about weights name ns-train's flags. Those of our own commands are their last parts."""
    try:
        yield
    except InputError as error:
        raise InputError(re.sub(r"--pipeline\.model\.\w+\.", "--", str(error))) from error
