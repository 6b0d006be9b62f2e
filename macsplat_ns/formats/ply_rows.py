"""A .ply file's vertices as they are stored. It needs no torch, so that the viewer starts at once."""

import re
from pathlib import Path

import numpy as np
from jaxtyping import Float
from numpy.lib.recfunctions import structured_to_unstructured

from macsplat_ns.errors import InputError

MAX_GAUSSIANS = 10_000_000
MAX_HEADER_BYTES = 1 << 14
TYPES = {
    "char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "uint": "uint32",
    "float": "float32",
    "double": "float64",
}
MEANS = ("x", "y", "z")
LOG_SCALES = ("scale_0", "scale_1", "scale_2")
QUATS = ("rot_0", "rot_1", "rot_2", "rot_3")
SH_CONSTANTS = ("f_dc_0", "f_dc_1", "f_dc_2")
Rows = np.ndarray
"""One record for each Gaussian, with a named field for each property."""


def read_rows(path: Path) -> tuple[Rows, list[str]]:
    """The Gaussians of an uncompressed splat, and the header's comments."""
    try:
        with path.open("rb") as file:
            header = re.split(rb"(?<=end_header)\r?\n", start := file.read(MAX_HEADER_BYTES), maxsplit=1)
            text = header[0].decode("latin-1").replace("\r", "")
            vertices = re.split(r"^element ", text, flags=re.MULTILINE)[1]  # some writers add cameras after them
            count = int(re.findall(r"\Avertex (\d+)$", vertices, re.MULTILINE)[0])
            if count > MAX_GAUSSIANS:
                raise InputError(f"{path} has {count:,} Gaussians, and the limit is {MAX_GAUSSIANS:,}.")
            kinds = {kind: kind for kind in TYPES.values()} | TYPES
            properties = re.findall(r"^property (\w+) (\w+)$", vertices, re.MULTILINE)
            file.seek(len(start) - len(header[1]))
            rows = np.fromfile(file, np.dtype([(name, kinds[kind]) for kind, name in properties]), count)
        needed = {*MEANS, *LOG_SCALES, *QUATS, *SH_CONSTANTS, "opacity", *higher_harmonics(rows)}
        is_whole = len(rows) == count and needed <= set(_names(rows)) and len(higher_harmonics(rows)) in (0, 9, 24, 45)
        if not is_whole or "binary_little_endian" not in text:
            raise ValueError
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except (ValueError, LookupError) as error:
        raise InputError(f"{path} is damaged, or is not an uncompressed, binary Gaussian splat.") from error
    if len(rows) and not _has_valid_row(rows, sorted(needed)):
        raise InputError(f"{path} has no valid Gaussians: each of its {len(rows):,} has a NaN or infinite value.")
    return rows, re.findall(r"^comment (.*)$", text, re.MULTILINE)


def encode_rows(rows: Rows, *comments: str) -> bytes:
    return encode_header(rows.dtype, len(rows), *comments) + np.ascontiguousarray(rows).data


def encode_header(fields: np.dtype, count: int, *comments: str) -> bytes:
    kinds = {kind: word for word, kind in TYPES.items()}
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment {comment}" for comment in comments),
        f"element vertex {count}",
        *(f"property {kinds[fields[name].name]} {name}" for name in fields.names or ()),
        "end_header\n",
    ]
    return "\n".join(header).encode("latin-1")


def columns(rows: Rows, *names: str) -> Float[np.ndarray, "count columns"]:
    return structured_to_unstructured(rows[list(names)], np.float32, copy=True)


def higher_harmonics(rows: Rows) -> list[str]:
    """Their names by coefficient, then channel. The file has all of red, then green, then blue."""
    count = sum(name.startswith("f_rest_") for name in _names(rows)) // 3
    return [f"f_rest_{channel * count + index}" for index in range(count) for channel in range(3)]


def _names(rows: Rows) -> tuple[str, ...]:
    return rows.dtype.names or ()


def _has_valid_row(rows: Rows, names: list[str]) -> bool:
    """Return whether any row has a finite position and no NaN in `names`. Logits and logarithms may be infinite."""
    chunks = (rows[start : start + 4096] for start in range(0, len(rows), 4096))
    return any(
        (np.isfinite(columns(chunk, *MEANS)).all(1) & ~np.isnan(columns(chunk, *names)).any(1)).any()
        for chunk in chunks
    )
