"""A ray caster for rooms. Without gloss, shading ignores the viewpoint, so a surface has one colour in every photo."""

import math

import numpy as np
from jaxtyping import Float, Int

from macsplat_ns.data.rooms.furnishing import BOX, CYLINDER, ELLIPSOID, HEIGHT, SHELL_COUNT, Triple
from macsplat_ns.jit import compiled

FAR = 1e9
HIGHLIGHT_SHARPNESS = 24
CONTACT_REACH = 0.14  # how far the shade in corners extends, in metres
EDGE_CONTRAST = 0.1
SUBPIXELS = ((-0.125, -0.375), (0.375, -0.125), (0.125, 0.375), (-0.375, 0.125))

kernel = compiled(fastmath=True, forceinline=True)


@kernel
def cast_rays(
    solids: np.ndarray, world_from_camera: Float[np.ndarray, "4 4"], focal: float, height: int, width: int
) -> tuple[Float[np.ndarray, "height width 3"], Float[np.ndarray, "height width"]]:
    """Antialiased colour, and the exact depth at each pixel's centre."""
    colour, depth = np.empty((height, width, 3)), np.empty((height, width))
    in_row = [_solids_in_row(solids, world_from_camera, focal, row + 0.5 - height / 2) for row in range(height)]
    casters = np.arange(SHELL_COUNT, len(solids))
    for row in range(height):
        for column in range(width):
            x, y = column + 0.5 - width / 2, row + 0.5 - height / 2
            colour[row, column], depth[row, column] = _trace(
                solids, in_row[row], casters, world_from_camera, focal, x, y
            )
    smooth = colour.copy()
    for row in range(height):
        for column in range(width):
            if _is_edge(colour, row, column):
                for dx, dy in SUBPIXELS:
                    x, y = column + 0.5 + dx - width / 2, row + 0.5 + dy - height / 2
                    extra, _ = _trace(solids, in_row[row], casters, world_from_camera, focal, x, y)
                    for channel in range(3):
                        smooth[row, column, channel] += (extra[channel] - colour[row, column, channel]) / 5
    return smooth, depth


@kernel
def _solids_in_row(
    solids: np.ndarray, world_from_camera: Float[np.ndarray, "4 4"], focal: float, y: float
) -> Int[np.ndarray, "count"]:
    """The few solids that rays through one row of pixels can hit."""
    near = np.zeros(len(solids), dtype=np.bool_)
    for index, solid in enumerate(solids):
        offset, radius = solid["centre"] - world_from_camera[:3, 3], solid["radius"]
        down, ahead = (offset * world_from_camera[:3, 1]).sum(), (offset * world_from_camera[:3, 2]).sum()
        reach = radius * math.hypot(focal, y) + abs(ahead) + radius  # with a pixel to spare, for the subpixels
        near[index] = ahead > -radius and abs(down * focal - ahead * y) < reach
    return np.flatnonzero(near)


@kernel
def _is_edge(colour: Float[np.ndarray, "height width 3"], row: int, column: int) -> bool:
    for y, x in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
        if 0 <= y < colour.shape[0] and 0 <= x < colour.shape[1]:
            for channel in range(3):
                if abs(colour[y, x, channel] - colour[row, column, channel]) > EDGE_CONTRAST:
                    return True
    return False


@kernel
def _trace(
    solids: np.ndarray,
    visible: Int[np.ndarray, "visible"],
    casters: Int[np.ndarray, "casters"],
    world_from_camera: Float[np.ndarray, "4 4"],
    focal: float,
    x: float,
    y: float,
) -> tuple[Triple, float]:
    """The colour and depth at (x, y) pixels from the principal point."""
    m, u, v = world_from_camera, x / focal, y / focal
    origin = (m[0, 3], m[1, 3], m[2, 3])
    ray = (
        m[0, 0] * u + m[0, 1] * v + m[0, 2],
        m[1, 0] * u + m[1, 1] * v + m[1, 2],
        m[2, 0] * u + m[2, 1] * v + m[2, 2],
    )
    index, depth = _first_hit(solids, visible, origin, ray)
    solid, point = solids[index], _step(origin, ray, depth)
    local = _to_local(solid, point)
    local_normal = _normal(solid, local)
    red, green, blue = _albedo(solid, local, local_normal, index, depth / focal)
    if solid["is_sky"]:
        return (red, green, blue), depth
    light, shine = _light(solids, casters, index, point, _along_world_axes(solid, local_normal), ray)
    return (red * light + shine, green * light + shine, blue * light + shine), depth


@kernel
def _first_hit(solids: np.ndarray, among: Int[np.ndarray, "count"], origin: Triple, ray: Triple) -> tuple[int, float]:
    best, nearest, inverse_length = 0, FAR, 1 / _dot(ray, ray)
    for index in among:
        solid = solids[index]
        offset = _offset(solid, origin)
        if _dot(offset, offset) - _dot(offset, ray) ** 2 * inverse_length < solid["radius"] ** 2:
            distance = _intersect(solid, _to_local(solid, origin), _along_own_axes(solid, ray))
            if distance < nearest:
                best, nearest = index, distance
    return best, nearest


@kernel
def _intersect(solid: np.void, origin: Triple, ray: Triple) -> float:
    """Every shape is round in its first few axes, and lies between two planes in each of the others."""
    round_axes = 3 if solid["shape"] == ELLIPSOID else 2 if solid["shape"] == CYLINDER else 0
    enter, leave, a, b, c = -FAR, FAR, 1e-20, 0.0, -1.0
    for axis in range(3):
        half, start, speed = solid["half_size"][axis], origin[axis], ray[axis]
        if axis < round_axes:
            a, b, c = a + (speed / half) ** 2, b + start * speed / half**2, c + (start / half) ** 2
        else:
            slowness = 1 / (speed if abs(speed) > 1e-12 else 1e-12)
            enter = max(enter, -start * slowness - half * abs(slowness))
            leave = min(leave, -start * slowness + half * abs(slowness))
    if round_axes:
        if b * b < a * c:
            return FAR
        root = math.sqrt(b * b - a * c)
        enter, leave = max(enter, (-b - root) / a), min(leave, (-b + root) / a)
    if solid["is_sky"]:
        return leave
    return enter if 0 < enter < leave else FAR


@kernel
def _normal(solid: np.void, local: Triple) -> Triple:
    half = solid["half_size"]
    x, y, z = local[0] / half[0], local[1] / half[1], local[2] / half[2]
    if solid["shape"] != ELLIPSOID and abs(z) > 1 - 1e-7:
        x, y = 0.0, 0.0
    elif solid["shape"] == CYLINDER:
        z = 0.0
    elif solid["shape"] == BOX:
        x, y, z = (x, 0.0, 0.0) if abs(x) > abs(y) else (0.0, y, 0.0)
    return _unit((x / half[0], y / half[1], z / half[2]))


@kernel
def _light(
    solids: np.ndarray, casters: Int[np.ndarray, "count"], own: int, point: Triple, normal: Triple, ray: Triple
) -> tuple[float, float]:
    """One lamp that casts shadows, and light from all round that fades in corners. Then the lamp's reflection."""
    lamp = solids[own]["lamp"]
    to_lamp = _step((lamp[0], lamp[1], lamp[2]), point, -1.0)
    is_sun = lamp[2] > HEIGHT
    direct = max(0.0, _dot(normal, _unit(to_lamp))) / (1.0 if is_sun else 1 + 0.04 * _dot(to_lamp, to_lamp))
    if direct > 0 and _first_hit(solids, casters, _step(point, normal, 1e-4), to_lamp)[1] < 1:
        direct = 0.0
    ambient, probe = 0.68 + 0.06 * normal[0] + 0.04 * normal[2], _step(point, normal, CONTACT_REACH)
    for index in range(len(solids)):
        solid = solids[index]
        offset = _offset(solid, probe)
        if index != own and not solid["is_sky"] and _dot(offset, offset) < (solid["radius"] + CONTACT_REACH) ** 2:
            nearness = max(0.0, 1 - _gap(solid, _to_local(solid, probe)) / CONTACT_REACH)
            ambient *= 1 - 0.22 * nearness**2
    halfway = _unit(_step(_unit(to_lamp), _unit(ray), -1.0))
    highlight = max(0.0, _dot(normal, halfway)) ** HIGHLIGHT_SHARPNESS
    return ambient + 0.55 * direct, solids[own]["gloss"] * direct * highlight


@kernel
def _gap(solid: np.void, local: Triple) -> float:
    """The distance to the solid's box."""
    half = solid["half_size"]
    return math.sqrt(
        max(0.0, abs(local[0]) - half[0]) ** 2
        + max(0.0, abs(local[1]) - half[1]) ** 2
        + max(0.0, abs(local[2]) - half[2]) ** 2
    )


@kernel
def _albedo(solid: np.void, local: Triple, normal: Triple, seed: int, pixel_width: float) -> Triple:
    sideways = solid["shape"] == BOX and abs(normal[0]) > 0.5
    u, v = local[1 if sideways else 0], local[1 if abs(normal[2]) > 0.99 else 2]
    tile_width, tile_height = solid["tile"][0], solid["tile"][1]
    v = v / tile_height + 0.5
    u = u / tile_width + 0.5 + 0.37 * math.floor(v)  # staggered, as bricks and planks are
    noise = 0.5 + solid["contrast"] * _noise(local, solid["frequency"], seed, pixel_width)
    share = solid["tile_share"]
    choice = 2 * (share * _hash(math.floor(u), math.floor(v), seed) + (1 - share) * min(1.0, max(0.0, noise)))
    to_seam = min((0.5 - abs(u % 1 - 0.5)) * tile_width, (0.5 - abs(v % 1 - 0.5)) * tile_height)
    in_seam = min(max(0.0, (solid["seam"] - to_seam) / pixel_width + 0.5), 2 * solid["seam"] / pixel_width, 1.0)
    gain = (1 - 0.55 * in_seam) * (1 + 2 * solid["grain"] * _noise(local, 30.0, seed, pixel_width))
    middle, end, blend = solid["palette"][1], solid["palette"][0 if choice < 1 else 2], abs(choice - 1)
    return (
        gain * _mix(middle[0], end[0], blend),
        gain * _mix(middle[1], end[1], blend),
        gain * _mix(middle[2], end[2], blend),
    )


@kernel
def _noise(point: Triple, frequency: float, seed: int, pixel_width: float) -> float:
    """Three octaves of value noise round 0. Each fades out before it is fine enough to alias."""
    total, amplitude = 0.0, 0.6
    for _ in range(3):
        fade = min(1.0, 2 - 2.5 * frequency * pixel_width)
        if fade <= 0:
            break
        x, y, z = _step((17.3 * seed, 0.31, 0.67), _turn(point, 0.8, 0.6), frequency)
        i, j, k = math.floor(x), math.floor(y), math.floor(z)
        s, t = _ease(x - i), _ease(y - j)
        value = _mix(_layer(i, j, k, s, t), _layer(i, j, k + 1, s, t), _ease(z - k))
        total += fade * amplitude * (value - 0.5)
        frequency, amplitude = 2.3 * frequency, amplitude / 2
    return total


@kernel
def _layer(i: int, j: int, k: int, s: float, t: float) -> float:
    return _mix(_mix(_hash(i, j, k), _hash(i + 1, j, k), s), _mix(_hash(i, j + 1, k), _hash(i + 1, j + 1, k), s), t)


@kernel
def _hash(i: int, j: int, k: int) -> float:
    bits = (i * 374761393 + j * 668265263 + k * 1440662683) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 13)) * 1274126177) & 0xFFFFFFFF
    return ((bits ^ (bits >> 16)) & 0xFFFF) / 0xFFFF


@kernel
def _to_local(solid: np.void, point: Triple) -> Triple:
    return _along_own_axes(solid, _offset(solid, point))


@kernel
def _along_own_axes(solid: np.void, vector: Triple) -> Triple:
    x, y, z = _turn(vector, solid["yaw"][0], -solid["yaw"][1])
    y, z, x = _turn((y, z, x), solid["tilt"][0], -solid["tilt"][1])
    return x, y, z


@kernel
def _along_world_axes(solid: np.void, local: Triple) -> Triple:
    y, z, x = _turn((local[1], local[2], local[0]), solid["tilt"][0], solid["tilt"][1])
    return _turn((x, y, z), solid["yaw"][0], solid["yaw"][1])


@kernel
def _offset(solid: np.void, point: Triple) -> Triple:
    return point[0] - solid["centre"][0], point[1] - solid["centre"][1], point[2] - solid["centre"][2]


@kernel
def _turn(vector: Triple, cos: float, sin: float) -> Triple:
    return cos * vector[0] - sin * vector[1], sin * vector[0] + cos * vector[1], vector[2]


@kernel
def _step(start: Triple, direction: Triple, length: float) -> Triple:
    return start[0] + length * direction[0], start[1] + length * direction[1], start[2] + length * direction[2]


@kernel
def _unit(vector: Triple) -> Triple:
    return _step((0.0, 0.0, 0.0), vector, 1 / math.sqrt(_dot(vector, vector)))


@kernel
def _dot(a: Triple, b: Triple) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@kernel
def _mix(a: float, b: float, share: float) -> float:
    return a + share * (b - a)


@kernel
def _ease(t: float) -> float:
    return t * t * (3 - 2 * t)
