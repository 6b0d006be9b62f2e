"""The CPU step's kernels: the L1 and SSIM loss of one tile with its gradient, and sparse Adam with constraints.

`autograd_step` has the same arithmetic in PyTorch, and the tests compare the two.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from macsplat_ns.jit import inlined, kernel, single
from macsplat_ns.lane_kernels import (
    WIDTH,
    Lanes,
    absolute,
    bit_field,
    exp2,
    gather,
    load,
    maximum,
    minimum,
    repeated,
    sqrt,
    store,
    total,
    where,
)
from macsplat_ns.render.blending_kernels import (
    ALPHA_PLANE,
    BLOCK_SIZE,
    DEPTH_PLANE,
    LANE_X,
    LANE_Y,
    PLANE_COUNT,
    TRANSMITTANCE_PLANE,
    Tile,
)
from macsplat_ns.render.projection_kernels import DEPTH, WEIGHT_SUM
from macsplat_ns.render.tables import ATTRIBUTE_COUNT, COLOR, MEAN, OPACITY, QUATERNION, SCALE

# The rows of the metadata table.
PIXEL_SIZE = 0
FIRST_BIAS = 1  # 1 - beta1 ** update_count, which corrects the first moment
SECOND_BIAS = 2
ERROR_SUM = 3  # since the last densification: the pixels' absolute errors, summed by blending weight
VIEW_COUNT = 4  # since the last densification
METADATA_COUNT = 5

SSIM_WINDOW = 2 * BLOCK_SIZE
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2
CLIPPED_LEVEL = 0.995  # where a photo is this bright, the scene may be brighter
MIN_WEIGHT_SUM = 0.01  # in pixels: a Gaussian that contributes less to a view is not updated by it
MIN_OPACITY = 0.005
# The alpha byte of a target pixel. Between the two, the pixel must show the background.
IGNORED = 0
VALID = 255


class AdamSettings(NamedTuple):
    """One step's hyperparameters, as `OptimizationOptions` describes them."""

    learning_rates: Float[np.ndarray, " 23"]
    beta1: float
    beta2: float
    epsilon: float
    min_scale: float
    max_elongation: float
    max_opacity: float


@kernel
def compute_loss_gradients(
    tile: Tile,
    framebuffer: Float[np.ndarray, "blocks 5 16"],
    target: UInt32[np.ndarray, "height width"],
    exposure: Float[np.ndarray, "2 3"],
    background: Float[np.ndarray, " 3"],
    ssim_weight: float,
    exposure_gradient: Float[np.ndarray, "2 3"],
) -> Float[np.ndarray, "blocks 5 16"]:
    """Return the gradient of the loss by each plane of `framebuffer`, with the absolute error in the depth plane.

    `target` holds RGBA bytes, and `exposure` a gain and an offset for each channel. The loss is summed over pixels
    and channels. SSIM is taken over disjoint windows of 2 x 2 blocks.
    """
    gradients = np.zeros_like(framebuffer)
    window = np.empty((4, 4, WIDTH), single)  # for each block: the prediction, the target, its validity and its color
    exposure_lanes = np.zeros((6, WIDTH), single)
    inverse_area = single(1 / SSIM_WINDOW**2)
    for window_row in range(0, tile.rows, 2):
        for window_column in range(0, tile.columns, 2):
            for channel in range(3):
                gain = exposure[0, channel]
                sum_x = sum_y = sum_squares = sum_products = repeated(0)
                for corner in range(4):
                    row = window_row + corner // 2
                    column = window_column + corner % 2
                    plane = (row * tile.columns + column) * PLANE_COUNT
                    if channel == 0:
                        _read_target(target, tile, row, column, gradients, plane)
                    kind = load(gradients, plane + DEPTH_PLANE)
                    transmittance = absolute(load(framebuffer, plane + TRANSMITTANCE_PLANE))
                    color = load(framebuffer, plane + channel) + transmittance * background[channel]
                    empty = gain * background[channel] + exposure[1, channel]
                    y = where(kind >= VALID, load(gradients, plane + channel), empty)
                    x = where(kind > IGNORED, color * gain + exposure[1, channel], y)
                    x = where((y > CLIPPED_LEVEL) & (x > y), y, x)
                    store(window, 4 * corner, x)
                    store(window, 4 * corner + 1, y)
                    store(window, 4 * corner + 2, kind)
                    store(window, 4 * corner + 3, color)
                    sum_x = sum_x + x
                    sum_y = sum_y + y
                    sum_squares = sum_squares + x * x + y * y
                    sum_products = sum_products + x * y
                constant, x_factor, y_factor = _differentiate_ssim(
                    total(sum_x) * inverse_area,
                    total(sum_y) * inverse_area,
                    total(sum_squares) * inverse_area,
                    total(sum_products) * inverse_area,
                )
                for corner in range(4):
                    plane = ((window_row + corner // 2) * tile.columns + window_column + corner % 2) * PLANE_COUNT
                    x = load(window, 4 * corner)
                    y = load(window, 4 * corner + 1)
                    kind = load(window, 4 * corner + 2)
                    l1_gradient = where(x > y, 1 - ssim_weight, where(x < y, ssim_weight - 1, 0))
                    ssim_gradient = x * x_factor + y * y_factor + constant
                    gradient = where(
                        (kind > IGNORED) & (minimum(x, y) <= CLIPPED_LEVEL),
                        l1_gradient - ssim_gradient * ssim_weight,
                        0,
                    )
                    store(gradients, plane + channel, gradient * gain)
                    # Until the last channel, the alpha plane sums the errors and the depth plane holds the kinds.
                    error = load(gradients, plane + ALPHA_PLANE) + absolute(x - y)
                    store(gradients, plane + (DEPTH_PLANE if channel == 2 else ALPHA_PLANE), error)
                    gradient = where(kind >= VALID, gradient, 0)
                    gain_gradient = gradient * load(window, 4 * corner + 3)
                    store(exposure_lanes, channel, load(exposure_lanes, channel) + gain_gradient)
                    store(exposure_lanes, 3 + channel, load(exposure_lanes, 3 + channel) + gradient)
    for plane in range(0, len(framebuffer) * PLANE_COUNT, PLANE_COUNT):
        alpha_gradient = repeated(0)
        for channel in range(3):
            alpha_gradient = alpha_gradient - load(gradients, plane + channel) * background[channel]
        store(gradients, plane + ALPHA_PLANE, alpha_gradient)
    for index in range(6):
        exposure_gradient[index // 3, index % 3] = total(load(exposure_lanes, index))
    return gradients


@inlined
def _read_target(
    target: UInt32[np.ndarray, "height width"], tile: Tile, row: int, column: int, planes: np.ndarray, first: int
) -> None:
    """Write one block's red, green, blue and alpha byte to `planes`. Pixels outside the image are IGNORED."""
    y = load(LANE_Y, 0) + (tile.top + BLOCK_SIZE * row)
    x = load(LANE_X, 0) + (tile.left + BLOCK_SIZE * column)
    words = gather(target, y, x)
    for channel in range(3):
        store(planes, first + channel, bit_field(words, 8 * channel, 8) * (1 / 255))
    is_inside = (x > 0) & (y > 0) & (x < target.shape[1]) & (y < target.shape[0])
    store(planes, first + 3, where(is_inside, bit_field(words, 24, 8), IGNORED))


@inlined
def _differentiate_ssim(
    mean_x: float, mean_y: float, mean_squares: float, mean_products: float
) -> tuple[float, float, float]:
    """Return (c, a, b), such that c + a x + b y is the derivative of a window's SSIM times its area by a pixel x."""
    two = single(2)
    squared_means = mean_x * mean_x + mean_y * mean_y
    luminance_denominator = squared_means + single(SSIM_C1)
    structure_denominator = max(mean_squares - squared_means, single(0)) + single(SSIM_C2)
    luminance = (two * mean_x * mean_y + single(SSIM_C1)) / luminance_denominator
    structure = (two * (mean_products - mean_x * mean_y) + single(SSIM_C2)) / structure_denominator
    y_factor = two * luminance / structure_denominator
    x_factor = -y_factor * structure
    luminance_gradient = two * (mean_y - luminance * mean_x) / luminance_denominator
    return structure * luminance_gradient - x_factor * mean_x - y_factor * mean_y, x_factor, y_factor


@kernel
def update_gaussians(
    settings: AdamSettings,
    is_drawn: Bool[np.ndarray, " groups"],
    splat_gradients: Float[np.ndarray, "groups 16 16"],
    gradients: Float[np.ndarray, "groups 23 16"],
    attributes: Float[np.ndarray, "groups 23 16"],
    moments: Float[np.ndarray, "groups 46 16"],
    metadata: Float[np.ndarray, "groups 5 16"],
) -> None:
    """Apply Adam to the Gaussians that the view showed. `gradients` is overwritten with the updates.

    Adam works on log scales and opacity logits, although the table holds the activated values.
    """
    for group in range(len(attributes)):
        if not is_drawn[group]:
            continue
        row = group * ATTRIBUTE_COUNT
        meta = group * METADATA_COUNT
        is_seen = load(splat_gradients, group * WIDTH + WEIGHT_SUM) > MIN_WEIGHT_SUM
        seen = where(is_seen, 1, 0)
        store(metadata, meta + VIEW_COUNT, load(metadata, meta + VIEW_COUNT) + seen)
        error_sum = load(splat_gradients, group * WIDTH + DEPTH)
        store(metadata, meta + ERROR_SUM, load(metadata, meta + ERROR_SUM) + error_sum * seen)
        first_rate = seen * (1 - settings.beta1)
        second_rate = seen * (1 - settings.beta2)
        first_bias = _update_average(metadata, meta + FIRST_BIAS, repeated(1), first_rate)
        second_bias = _update_average(metadata, meta + SECOND_BIAS, repeated(1), second_rate)
        first_correction = where(is_seen, 1 / maximum(first_bias, 1e-6), 0)
        second_correction = 1 / maximum(second_bias, 1e-6)

        pixel_size = load(metadata, meta + PIXEL_SIZE)
        opacity = load(attributes, row + OPACITY)
        step_length = sqrt(_compute_median_scale(attributes, row) * pixel_size)
        for axis in range(3):
            _multiply_row(gradients, row + MEAN + axis, step_length)
            _multiply_row(gradients, row + SCALE + axis, load(attributes, row + SCALE + axis))
        _multiply_row(gradients, row + OPACITY, opacity * (1 - opacity))
        for field in range(ATTRIBUTE_COUNT):
            gradient = load(gradients, row + field)
            first = _update_average(moments, 2 * row + field, gradient, first_rate)
            second = _update_average(moments, 2 * row + ATTRIBUTE_COUNT + field, gradient * gradient, second_rate)
            update = first * first_correction / (sqrt(second * second_correction) + settings.epsilon)
            store(gradients, row + field, update * -settings.learning_rates[field])

        for axis in range(3):
            mean = load(attributes, row + MEAN + axis) + load(gradients, row + MEAN + axis) * step_length
            store(attributes, row + MEAN + axis, mean)
            scale = load(attributes, row + SCALE + axis) * _exponentiate(load(gradients, row + SCALE + axis))
            store(attributes, row + SCALE + axis, maximum(scale, pixel_size * settings.min_scale * seen))
        max_scale = where(is_seen, _compute_median_scale(attributes, row) * settings.max_elongation, 1e30)
        for field in range(row + SCALE, row + SCALE + 3):
            store(attributes, field, minimum(load(attributes, field), max_scale))
        odds = opacity * _exponentiate(load(gradients, row + OPACITY))
        updated_opacity = minimum(maximum(odds / (odds + 1 - opacity), MIN_OPACITY), settings.max_opacity)
        store(attributes, row + OPACITY, where(is_seen, updated_opacity, opacity))
        for field in range(row + QUATERNION, row + OPACITY):
            store(attributes, field, load(attributes, field) + load(gradients, field))
        for field in range(row + COLOR, row + ATTRIBUTE_COUNT):
            store(attributes, field, load(attributes, field) + load(gradients, field))


@kernel
def gather_gaussians(
    table: Float[np.ndarray, "groups fields 16"],
    indices: Int[np.ndarray, " count"],
    selected: Float[np.ndarray, "new_groups fields 16"],
) -> None:
    for position in range(len(indices)):
        index = np.uint64(indices[position])
        for field in range(table.shape[1]):
            selected[position >> 4, field, position & 15] = table[index >> np.uint64(4), field, index & np.uint64(15)]


@inlined
def _update_average(table: np.ndarray, row: int, value: Lanes, rate: Lanes) -> Lanes:
    average = load(table, row)
    average = average + (value - average) * rate
    store(table, row, average)
    return average


@inlined
def _multiply_row(table: np.ndarray, row: int, factor: Lanes) -> None:
    store(table, row, load(table, row) * factor)


@inlined
def _exponentiate(values: Lanes) -> Lanes:
    return exp2(values * (1 / math.log(2)))


@inlined
def _compute_median_scale(attributes: np.ndarray, row: int) -> Lanes:
    x = load(attributes, row + SCALE)
    y = load(attributes, row + SCALE + 1)
    return maximum(minimum(x, y), minimum(maximum(x, y), load(attributes, row + SCALE + 2)))
