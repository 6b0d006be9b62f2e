"""EWA projection of 3D Gaussians to 2D splats, and its backward pass, for 16 Gaussians at a time.

The constants are gsplat's. The inputs are tables as `tables` defines them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from macsplat_ns.jit import exact_inlined, exact_kernel
from macsplat_ns.lane_kernels import (
    WIDTH,
    Lanes,
    any_of,
    approximate_log2,
    floor,
    least,
    load,
    maximum,
    minimum,
    repeated,
    sqrt,
    store,
    total,
    transpose_rows,
    where,
)
from macsplat_ns.render.tables import COLOR, COLOR_SLOPE, MEAN, OPACITY, QUATERNION, SCALE

NEAR_PLANE = 0.01
FAR_PLANE = 1e10
DILATION = 0.3  # added to each splat's variance, in square pixels
JACOBIAN_MARGIN = 0.15  # the Jacobian is clamped at this fraction of the image size outside its border
GSPLAT_TILE_SIZE = 16
MIN_ALPHA = 1 / 255
EMPTY_BOUND = 1e9  # the left and top of a culled splat's box, whose right and bottom are its negative

# The columns of a splat. At the offset (dx, dy) from (X, Y), its squared Mahalanobis distance is
# X_PRECISION * (dx - SHEAR * dy)^2 + Y_PRECISION * dy^2. HALF_WIDTH is that of its longest visible row.
X, Y, SHEAR, X_PRECISION, Y_PRECISION, SPLAT_OPACITY, RED, GREEN, BLUE, DEPTH, HALF_WIDTH, BOX = range(12)
# A bounding box in pixels, with exclusive right and bottom. A splat's starts at its column BOX.
LEFT, TOP, RIGHT, BOTTOM = range(4)
# The columns of a splat's gradient. The moments are those of the gradient of log alpha, in sheared offsets.
# WEIGHT_SUM is the sum of the splat's blending weights.
MOMENT, MOMENT_X, MOMENT_Y, MOMENT_XX, MOMENT_XY, MOMENT_YY = range(6)
WEIGHT_SUM = 10

type Vector = tuple[Any, Any, Any]  # of lanes or scalars: tuples stay in registers


class Frustum(NamedTuple):
    fx: float
    fy: float
    cx: float
    cy: float
    height: float
    width: float
    position: tuple[float, float, float]
    """Of the camera. Subtracting it before the rotation keeps the precision of the points near it."""
    box_alpha: float
    """A splat's box ends where its alpha falls to this. Above MIN_ALPHA, the faint rim may be cut off."""


class ImageAxis(NamedTuple):
    """The projection to one pixel coordinate, linearized at a Gaussian's mean."""

    slope: Lanes
    """x / z or y / z."""
    clamped_slope: Lanes
    jacobian_world: Vector
    jacobian_local: Vector
    """Along the Gaussian's own axes."""
    deviation: Vector
    """The displacement in pixels for one standard deviation along each of those axes."""


class Projection(NamedTuple):
    horizontal: ImageAxis
    vertical: ImageAxis
    quaternion_w: Lanes
    """Of the normalized quaternion."""
    quaternion_xyz: Vector
    quaternion_norm: Lanes
    variance_x: Lanes
    variance_y: Lanes
    determinant: Lanes
    shear: Lanes


@exact_kernel
def project_gaussians(
    frustum: Frustum,
    camera_from_world: Float[np.ndarray, "3 4"],
    table: Float[np.ndarray, "groups fields 16"],
    splats: Float[np.ndarray, "groups 16 16"],
    boxes: Float[np.ndarray, "groups 4 16"],
    group_boxes: Float[np.ndarray, "batches 4 16"],
) -> None:
    """Write each visible Gaussian's row of `splats`, its lane of `boxes`, and each group's lane of `group_boxes`."""
    for group in range(len(table)):
        for side in range(4):
            group_boxes[group // WIDTH, side, group % WIDTH] = EMPTY_BOUND if side < RIGHT else -EMPTY_BOUND
        row = group * table.shape[1]
        mean = _load_vector(table, row + MEAN)
        offset = _subtract(mean, frustum.position)
        point = _rotate_to_camera(camera_from_world, offset)
        opacity = load(table, row + OPACITY)
        is_visible = (point[2] >= NEAR_PLANE) & (point[2] <= FAR_PLANE) & (opacity >= MIN_ALPHA)
        if not any_of(is_visible):
            continue
        projection = _linearize_projection(frustum, camera_from_world, point, table, row)
        x = projection.horizontal.slope * frustum.fx + frustum.cx
        y = projection.vertical.slope * frustum.fy + frustum.cy
        max_distance = approximate_log2(maximum(opacity * (1 / frustum.box_alpha), 2)) * (2 * math.log(2))
        half_trace = (projection.variance_x + projection.variance_y) * 0.5
        eigenvalue = half_trace + sqrt(maximum(half_trace * half_trace - projection.determinant, 0.01))
        radius = _round_up(sqrt(eigenvalue) * 3)
        left, right = _compute_extent(x, sqrt(max_distance * projection.variance_x), radius, frustum.width)
        top, bottom = _compute_extent(y, sqrt(max_distance * projection.variance_y), radius, frustum.height)
        is_visible = is_visible & (left < right) & (top < bottom) & (projection.determinant < math.inf)
        if not any_of(is_visible):
            continue

        first = group * WIDTH
        for side, bound in enumerate((left, top, 0 - right, 0 - bottom)):
            sign = 1 if side < RIGHT else -1
            masked = where(is_visible, bound, EMPTY_BOUND)
            group_boxes[group // WIDTH, side, group % WIDTH] = sign * least(masked)
            store(boxes, 4 * group + side, masked * sign)
            store(splats, first + BOX + side, masked * sign)
        row_variance = projection.determinant / projection.variance_y
        store(splats, first + X, x)
        store(splats, first + Y, y)
        store(splats, first + SHEAR, projection.shear)
        store(splats, first + X_PRECISION, 1 / row_variance)
        store(splats, first + Y_PRECISION, 1 / projection.variance_y)
        store(splats, first + SPLAT_OPACITY, opacity)
        store(splats, first + DEPTH, point[2])
        store(splats, first + HALF_WIDTH, sqrt(max_distance * row_variance))
        direction = _normalize(offset)
        for channel in range(3):
            store(splats, first + RED + channel, maximum(_compute_color(table, row, channel, direction), 0))
        transpose_rows(splats, first)


@exact_kernel
def backpropagate_projection(
    frustum: Frustum,
    camera_from_world: Float[np.ndarray, "3 4"],
    table: Float[np.ndarray, "groups fields 16"],
    is_drawn: Bool[np.ndarray, " groups"],
    splat_gradients: Float[np.ndarray, "groups 16 16"],
    gradients: Float[np.ndarray, "groups fields 16"],
    has_depth: bool,
) -> Float[np.ndarray, "3 4"]:
    """Write the `gradients` of the groups in `is_drawn`, and return the gradient of `camera_from_world`.

    Those groups of `splat_gradients` are left transposed, with one column to a row. Without `has_depth`, their column
    DEPTH is not a gradient, and is ignored.
    """
    camera_lanes = np.zeros((12, WIDTH), np.float32)
    forward = _get_row(camera_from_world, 2)
    for group in range(len(table)):
        if not is_drawn[group]:
            continue
        row = group * table.shape[1]
        first = group * WIDTH
        transpose_rows(splat_gradients, first)
        is_used = load(splat_gradients, first + WEIGHT_SUM) > 0  # the other lanes may hold NaN
        mean = _mask_vector(is_used, _load_vector(table, row + MEAN))
        scale = _load_vector(table, row + SCALE)
        offset = _subtract(mean, frustum.position)
        point = _rotate_to_camera(camera_from_world, offset)
        projection = _linearize_projection(frustum, camera_from_world, point, table, row)
        w = projection.quaternion_w
        xyz = projection.quaternion_xyz

        # The inverse covariance times a pixel's offset is (p x, q x + s y), in sheared offsets.
        p = projection.variance_y / projection.determinant
        q = 0 - projection.shear * p
        s = 1 / projection.variance_y
        moment_x = load(splat_gradients, first + MOMENT_X)
        xx, xy, yy = _load_vector(splat_gradients, first + MOMENT_XX)
        center_gradients = (p * moment_x, q * moment_x + s * load(splat_gradients, first + MOMENT_Y))
        doubled_variance_gradients = (p * p * xx, q * q * xx + s * s * yy + q * s * xy * 2)
        covariance_gradient = p * (q * xx + s * xy)

        zero = (repeated(0), repeated(0), repeated(0))
        mean_gradient = scale_gradient = torque = zero
        depth_gradient = load(splat_gradients, first + DEPTH) if has_depth else repeated(0)
        axes = (projection.horizontal, projection.vertical)
        for index in range(2):
            axis = axes[index]
            focal = frustum.fx if index == 0 else frustum.fy
            deviation_gradient = _combine(
                doubled_variance_gradients[index], axis.deviation, covariance_gradient, axes[1 - index].deviation
            )
            local_gradient = _multiply(deviation_gradient, scale)
            world_gradient = _mask_vector(is_used, _rotate_vector(w, xyz, local_gradient))
            scale_gradient = _add(scale_gradient, _multiply(deviation_gradient, axis.jacobian_local))
            torque = _add(torque, _cross(local_gradient, axis.jacobian_local))

            zoom = where(is_used, focal / point[2], 0)
            is_unclamped = (axis.slope <= axis.clamped_slope) & (axis.slope >= axis.clamped_slope)
            slope_gradient = center_gradients[index] * focal - where(
                is_unclamped, zoom * _dot(world_gradient, forward), 0
            )
            depth_gradient = (
                depth_gradient - (slope_gradient * axis.slope + _dot(world_gradient, axis.jacobian_world)) / point[2]
            )
            point_gradient = where(is_used, slope_gradient / point[2], 0)
            mean_gradient = _add(mean_gradient, _scale_vector(point_gradient, _get_row(camera_from_world, index)))
            _accumulate_row(camera_lanes, index, _combine(zoom, world_gradient, point_gradient, mean), point_gradient)
            slope_zoom = where(is_used, 0 - zoom * axis.clamped_slope, 0)
            _accumulate_row(camera_lanes, 2, _scale_vector(slope_zoom, world_gradient), repeated(0))
        depth_gradient = where(is_used, depth_gradient, 0)
        mean_gradient = _add(mean_gradient, _scale_vector(depth_gradient, forward))
        _accumulate_row(camera_lanes, 2, _scale_vector(depth_gradient, mean), depth_gradient)

        # A small rotation t about the Gaussian's own axes multiplies its quaternion by (1, t / 2).
        factor = 2 / projection.quaternion_norm
        xyz_gradient = _combine(factor * w, torque, factor, _cross(xyz, torque))
        opacity_gradient = load(splat_gradients, first + MOMENT) / load(table, row + OPACITY)
        store(gradients, row + QUATERNION, where(is_used, 0 - factor * _dot(xyz, torque), 0))
        store(gradients, row + OPACITY, where(is_used, opacity_gradient, 0))
        direction = _normalize(offset)
        for index in range(3):
            store(gradients, row + MEAN + index, mean_gradient[index])
            store(gradients, row + SCALE + index, where(is_used, scale_gradient[index], 0))
            store(gradients, row + QUATERNION + 1 + index, where(is_used, xyz_gradient[index], 0))
            is_unclipped = _compute_color(table, row, index, direction) >= 0
            color_gradient = where(is_unclipped, load(splat_gradients, first + RED + index), 0)
            store(gradients, row + COLOR + index, color_gradient)
            if table.shape[1] > COLOR_SLOPE:
                for component in range(3):
                    slope_row = row + COLOR_SLOPE + 3 * component + index
                    store(gradients, slope_row, where(is_used, color_gradient * direction[component], 0))
    camera_gradient = np.empty((3, 4))
    for index in range(12):
        camera_gradient[index // 4, index % 4] = total(load(camera_lanes, index))
    return camera_gradient


@exact_inlined
def _linearize_projection(
    frustum: Frustum, camera_from_world: Float[np.ndarray, "3 4"], point: Vector, table: np.ndarray, row: int
) -> Projection:
    """Project the covariances of the group that starts at `row`, whose means in the camera's frame are `point`."""
    scale = _load_vector(table, row + SCALE)
    w = load(table, row + QUATERNION)
    xyz = _load_vector(table, row + QUATERNION + 1)
    norm = sqrt(w * w + _dot(xyz, xyz))
    inverse_norm = 1 / norm
    w = w * inverse_norm
    xyz = _scale_vector(inverse_norm, xyz)
    inverse_depth = 1 / point[2]

    def linearize_axis(index: int, focal: float, center: float, size: float) -> ImageAxis:
        slope = point[index] * inverse_depth
        zoom = inverse_depth * focal
        margin = JACOBIAN_MARGIN * size
        clamped = minimum(maximum(slope, (-margin - center) / focal), (size + margin - center) / focal)
        world = _combine(zoom, _get_row(camera_from_world, index), 0 - zoom * clamped, _get_row(camera_from_world, 2))
        local = _rotate_vector(0 - w, xyz, world)
        return ImageAxis(slope, clamped, world, local, _multiply(local, scale))

    horizontal = linearize_axis(0, frustum.fx, frustum.cx, frustum.width)
    vertical = linearize_axis(1, frustum.fy, frustum.cy, frustum.height)
    variance_x = _dot(horizontal.deviation, horizontal.deviation) + DILATION
    variance_y = _dot(vertical.deviation, vertical.deviation) + DILATION
    # Lagrange's identity gives the determinant without the cancellation of xx * yy - xy^2.
    normal = _cross(horizontal.deviation, vertical.deviation)
    determinant = _dot(normal, normal) + (variance_x + variance_y - DILATION) * DILATION
    shear = _dot(horizontal.deviation, vertical.deviation) / variance_y
    return Projection(horizontal, vertical, w, xyz, norm, variance_x, variance_y, determinant, shear)


@exact_inlined
def _compute_extent(center: Lanes, visible_radius: Lanes, radius: Lanes, size: float) -> tuple[Lanes, Lanes]:
    """Return the pixel range along one axis where a splat is visible, within the tiles that gsplat would give it."""
    first_tile = floor((center - radius) * (1 / GSPLAT_TILE_SIZE)) * GSPLAT_TILE_SIZE
    end_tile = _round_up((center + radius) * (1 / GSPLAT_TILE_SIZE)) * GSPLAT_TILE_SIZE
    first = maximum(maximum(_round_up(center - visible_radius - 0.5), first_tile), 0)
    end = minimum(minimum(floor(center + visible_radius + 0.5), end_tile), size)
    return first, where((center + radius > 0) & (center - radius < size), end, 0)


@exact_inlined
def _normalize(a: Vector) -> Vector:
    return _scale_vector(1 / sqrt(_dot(a, a)), a)


@exact_inlined
def _compute_color(table: np.ndarray, row: int, channel: int, direction: Vector) -> Lanes:
    color = load(table, row + COLOR + channel)
    if table.shape[1] > COLOR_SLOPE:
        for component in range(3):
            color = color + load(table, row + COLOR_SLOPE + 3 * component + channel) * direction[component]
    return color


@exact_inlined
def _rotate_to_camera(matrix: Float[np.ndarray, "3 4"], a: Vector) -> Vector:
    return _dot(a, _get_row(matrix, 0)), _dot(a, _get_row(matrix, 1)), _dot(a, _get_row(matrix, 2))


@exact_inlined
def _accumulate_row(matrix_lanes: Float[np.ndarray, "12 16"], row: int, rotation: Vector, translation: Lanes) -> None:
    for column, value in enumerate((rotation[0], rotation[1], rotation[2], translation)):
        store(matrix_lanes, 4 * row + column, load(matrix_lanes, 4 * row + column) + value)


@exact_inlined
def _rotate_vector(w: Lanes, xyz: Vector, vector: Vector) -> Vector:
    doubled = _cross(xyz, _add(_scale_vector(w, vector), _cross(xyz, vector)))
    return _add(vector, _add(doubled, doubled))


@exact_inlined
def _round_up(values: Lanes) -> Lanes:
    return 0 - floor(0 - values)


@exact_inlined
def _get_row(matrix: Float[np.ndarray, "3 4"], row: int) -> Vector:
    return matrix[row, 0], matrix[row, 1], matrix[row, 2]


@exact_inlined
def _load_vector(table: np.ndarray, row: int) -> Vector:
    return load(table, row), load(table, row + 1), load(table, row + 2)


@exact_inlined
def _mask_vector(mask: Lanes, a: Vector) -> Vector:
    return where(mask, a[0], 0), where(mask, a[1], 0), where(mask, a[2], 0)


@exact_inlined
def _scale_vector(factor: Lanes, a: Vector) -> Vector:
    return factor * a[0], factor * a[1], factor * a[2]


@exact_inlined
def _combine(s: Lanes, a: Vector, t: Lanes, b: Vector) -> Vector:
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]


@exact_inlined
def _add(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@exact_inlined
def _subtract(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@exact_inlined
def _multiply(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@exact_inlined
def _dot(a: Vector, b: Vector) -> Lanes:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@exact_inlined
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
