"""The small, lossy splat formats. Both keep the .ply's axes, which is how PlayCanvas reads them."""

import gzip
import logging
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from macsplat_ns.errors import InputError
from macsplat_ns.formats.ply import encode_ply
from macsplat_ns.geometry.gaussians import Gaussians

CONVERTER_SCRIPT = Path(__file__).with_name("gaussforge_process.py")

# .spz stores a position as a signed 24-bit fixed-point number, and a scale as a byte n that means exp(n / 16 - 10).
SPZ_FRACTION_BITS_OFFSET = 13  # in the header
SPZ_MAX_FRACTION_BITS = 24
SPZ_MAX_POSITION = 2**23 - 1
SPZ_MIN_SCALE = math.exp(-10)
SPZ_MAX_SCALE = math.exp(255 / 16 - 10)
GAUSSFORGE_FRACTION_BITS = 12

log = logging.getLogger(__name__)


def write_sog(path: Path, gaussians: Gaussians) -> None:
    path.write_bytes(_convert(_select_finite(gaussians, path), "sog"))


def write_spz(path: Path, gaussians: Gaussians) -> None:
    """Write `gaussians` with as many fraction bits as their extent allows. Log any change that the format forces."""
    gaussians = _fit_spz_ranges(_select_finite(gaussians, path), path)
    max_position = max(float(gaussians.means.abs().max()), 2.0**-SPZ_MAX_FRACTION_BITS)
    fraction_bits = min(math.floor(math.log2(SPZ_MAX_POSITION / max_position)), SPZ_MAX_FRACTION_BITS)
    # gaussforge has no option for the fraction bits, so scale its input and patch its header.
    shifted_means = gaussians.means * 2.0 ** (fraction_bits - GAUSSFORGE_FRACTION_BITS)
    contents = bytearray(gzip.decompress(_convert(replace(gaussians, means=shifted_means), "spz")))
    contents[SPZ_FRACTION_BITS_OFFSET] = fraction_bits
    path.write_bytes(gzip.compress(contents, compresslevel=6, mtime=0))


def _fit_spz_ranges(gaussians: Gaussians, path: Path) -> Gaussians:
    """Bring positions and scales into the ranges of .spz, using only transforms that preserve appearance.

    If the scales do not fit, the whole scene is multiplied by a power of ten. An outlier that no such factor can fit
    is scaled about the scene's median position, from which it then looks the same.
    """
    means = gaussians.means.double()
    sizes = gaussians.scales.double().amax(1)
    median_size = max(float(sizes.median()), 1e-12)
    center = means.median(0).values
    offsets = means - center

    # At 2^18 median sizes, the position step is 1/32 of that size. The second term covers sparse point clouds.
    max_offset = max(2**18 * median_size, 64 * float(means.abs().amax(1).median()))
    contraction = (max_offset / offsets.abs().amax(1)).clamp_max(1)
    sizes = sizes * contraction
    max_position = max(float((center + offsets * contraction[:, None]).abs().max()), median_size)

    min_exponent = math.ceil(math.log10(4 * SPZ_MIN_SCALE / median_size))
    is_inlier = (contraction == 1) & (sizes * 10.0**min_exponent <= SPZ_MAX_SCALE)
    max_size = float(sizes.where(is_inlier, 0).clamp_min(median_size).max())
    max_exponent = math.floor(math.log10(min(SPZ_MAX_SCALE / max_size, SPZ_MAX_POSITION / 2 / max_position)))
    unit_factor = 10.0 ** min(max(min_exponent, 0), max_exponent)
    contraction *= (SPZ_MAX_SCALE / (unit_factor * sizes)).clamp_max(1)

    if unit_factor != 1:
        log.warning("%s is scaled by %g, to fit the range of sizes that .spz can store.", path.name, unit_factor)
    if outlier_count := int((contraction < 1).sum()):
        log.warning(
            "%s: %d of %d Gaussians are too distant or too large for .spz, and were scaled toward the scene's center.",
            path.name,
            outlier_count,
            len(means),
        )
    return replace(
        gaussians,
        means=(unit_factor * (center + offsets * contraction[:, None])).float(),
        scales=(unit_factor * gaussians.scales * contraction[:, None]).float(),
    )


def _select_finite(gaussians: Gaussians, path: Path) -> Gaussians:
    finite_gaussians = gaussians.finite()
    if not len(finite_gaussians.means):
        raise InputError(f"Cannot write {path.name}: every Gaussian has a NaN or infinite value.")
    return finite_gaussians


def _convert(gaussians: Gaussians, suffix: str) -> bytes:
    """Run gaussforge in a subprocess. It holds the GIL throughout, which would block this process's signal handlers."""
    command = [sys.executable, "-P", CONVERTER_SCRIPT, suffix]
    process = subprocess.run(command, input=encode_ply(gaussians), capture_output=True)
    if process.returncode:
        details = process.stderr.decode(errors="replace").strip()
        raise RuntimeError(f"gaussforge exited with status {process.returncode} while writing .{suffix}: {details}")
    return process.stdout
