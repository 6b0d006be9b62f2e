"""The inner loop of overlap, which a scene of 1,000 frames runs 256 million times. It has no branch, so it is SIMD."""

import math

import numpy as np
from jaxtyping import Float

from macsplat_ns.jit import ONE, ZERO, inlined, kernel, single

DEPTH_TOLERANCE = single(0.1)  # relative, and loose because the maps are coarse
TINY, PI = single([1e-30, math.pi])
A0, A1, A2, A3 = single([1.5707288, -0.2121144, 0.0742610, -0.0187293])  # Abramowitz and Stegun, 4.4.45


@kernel
def look_at_probes(
    probes: Float[np.ndarray, "frames 4 count"],
    positions: Float[np.ndarray, "frames 3"],
    index: int,
    projection: Float[np.ndarray, "3 3"],
    depth: Float[np.ndarray, "height width"],
) -> tuple[Float[np.ndarray, "frames"], Float[np.ndarray, "frames"]]:
    """How many of each frame's probes frame `index` sees, and the sum of their parallax in radians.

    A probe is its unit ray from its own camera and its distance, which is 0 if unknown. `projection` takes an offset
    from camera `index` to a homogeneous pixel.
    """
    seen, parallax, count = np.zeros(len(probes)), np.zeros(len(probes)), probes.shape[2]
    height, width, surfaces = single(depth.shape[0]), single(depth.shape[1]), depth.ravel()
    (m00, m01, m02), (m10, m11, m12), (m20, m21, m22) = projection
    cells, depths, cosines = np.empty(count, np.uint32), np.empty(count, np.float32), np.empty(count, np.float32)
    behind, has_depth = np.zeros(count, np.float32), depth.any()
    for owner in range(len(probes)):
        bx, by, bz = positions[owner, 0], positions[owner, 1], positions[owner, 2]
        bx, by, bz = bx - positions[index, 0], by - positions[index, 1], bz - positions[index, 2]
        for probe in range(count):
            rx, ry, rz = probes[owner, 0, probe], probes[owner, 1, probe], probes[owner, 2, probe]
            distance = probes[owner, 3, probe]
            x, y, z = bx + distance * rx, by + distance * ry, bz + distance * rz
            w = max(m20 * x + m21 * y + m22 * z, TINY)
            u, v = (m00 * x + m01 * y + m02 * z) / w, (m10 * x + m11 * y + m12 * z) / w
            is_inside = (w > TINY) & (distance > ZERO) & (u >= ZERO) & (u < width) & (v >= ZERO) & (v < height)
            cells[probe] = np.int32(np.floor(v) * width + np.floor(u) if is_inside else ZERO)
            depths[probe] = w if is_inside else ZERO
            cosines[probe] = (x * rx + y * ry + z * rz) / math.sqrt(x * x + y * y + z * z + TINY)
        if has_depth:
            for probe in range(count):
                behind[probe] = surfaces[cells[probe]]
        weights, angles = ZERO, ZERO
        for probe in range(count):
            w, surface, cosine = depths[probe], behind[probe], cosines[probe]
            agrees = ONE if abs(surface - w) < DEPTH_TOLERANCE * w else ZERO
            # Where no depth can show occlusion, a surface seen from a very different side is probably hidden.
            facing = max(ZERO, cosine) * cosine if w > ZERO else ZERO
            weight = agrees if surface > ZERO else facing
            weights += weight
            angles += weight * _acos(cosine)
        seen[owner], parallax[owner] = weights, angles
    return seen, parallax


@inlined
def _acos(cosine: float) -> float:
    """To 0.004 degrees."""
    x = min(abs(cosine), ONE)
    angle = math.sqrt(ONE - x) * (A0 + x * (A1 + x * (A2 + x * A3)))
    return angle if cosine >= ZERO else PI - angle
