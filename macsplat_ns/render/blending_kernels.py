"""Front-to-back alpha blending of one image tile, and its backward pass. The constants are gsplat's.

A tile's framebuffer is stored in blocks of 4 x 4 pixels, one pixel to a lane. Each splat visits only the unsaturated
blocks near its ellipse. The forward pass records those visits, and the backward pass replays them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numba.cpython.unsafe.numbers import trailing_zeros

from macsplat_ns.jit import exact_inlined, exact_kernel, single
from macsplat_ns.lane_kernels import (
    WIDTH,
    Lanes,
    absolute,
    any_of,
    load,
    maximum,
    minimum,
    multiply_add,
    pack_mask,
    reduce_sums,
    repeated,
    store,
    where,
)
from macsplat_ns.render.projection_kernels import (
    BLUE,
    BOTTOM,
    BOX,
    DEPTH,
    GREEN,
    HALF_WIDTH,
    LEFT,
    MIN_ALPHA,
    RED,
    RIGHT,
    SHEAR,
    SPLAT_OPACITY,
    TOP,
    X_PRECISION,
    Y_PRECISION,
    X,
    Y,
)

MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4  # the splat that would take a pixel below this saturates it instead, and is not drawn
APPROXIMATE_MIN_TRANSMITTANCE = 2e-3  # under one 8-bit level
TRANSMITTANCE_FLOOR = 1e-6  # prevents denormals and division by zero
# A fit of exp(-d / 16) for squared distances d up to MAX_SQUARED_DISTANCE, from the constant term up.
GAUSSIAN_POLYNOMIAL = (0.99999694, -0.062488054, 0.0019452588, -3.8806277e-05, 4.4241976e-07)
MAX_SQUARED_DISTANCE = 11.4
RADIX_BITS = 8
BLOCK_SIZE = 4  # it divides gsplat's tile size, so a block is either wholly inside a splat's tiles or outside them
BLOCK_RADIUS = (BLOCK_SIZE - 1) / 2  # from its center to its outer pixels' centers
LANE_Y, LANE_X = (np.indices((BLOCK_SIZE, BLOCK_SIZE)).reshape(2, 1, WIDTH) + 0.5).astype(single)

# The planes of a block, after red, green and blue. Transmittance is negated once its pixel is saturated.
DEPTH_PLANE = 3
TRANSMITTANCE_PLANE = 4
PLANE_COUNT = 5
# In a gradient, the last plane is that of alpha.
ALPHA_PLANE = TRANSMITTANCE_PLANE


class Tile(NamedTuple):
    top: int
    """In pixels. It and `left` are multiples of BLOCK_SIZE, and may be negative."""
    left: int
    rows: int
    """In blocks."""
    columns: int


class Recording(NamedTuple):
    """The visits of a forward pass. The backward pass overwrites `weights`."""

    drawn: Int[np.ndarray, "drawn 2"]
    """For each splat that visited a block: its index, and the end of its visits."""
    blocks: Int[np.ndarray, " visits"]
    """Each as row * 256 + column."""
    weights: Float[np.ndarray, "visits 16"]


@exact_kernel
def sort_splats(
    tile: Tile,
    splats: Float[np.ndarray, "count 16"],
    boxes: Float[np.ndarray, "groups 4 16"],
    group_boxes: Float[np.ndarray, "batches 4 16"],
) -> Int[np.ndarray, " overlapping"]:
    """Return the indices of the splats whose boxes overlap `tile`, by depth and then by index."""
    groups = np.empty(len(boxes), np.uint32)
    group_count = 0
    for batch in range(len(group_boxes)):
        bits = _test_overlap(tile, group_boxes, batch)
        while bits:
            groups[group_count] = batch * WIDTH + trailing_zeros(bits)  # pyright: ignore[reportCallIssue]
            group_count += 1
            bits &= bits - 1
    keys = np.empty(group_count * WIDTH, np.uint64)
    count = 0
    for group in groups[:group_count]:
        bits = _test_overlap(tile, boxes, group)
        while bits:
            index = group * WIDTH + trailing_zeros(bits)  # pyright: ignore[reportCallIssue]
            depth_bits = single(splats[index, DEPTH]).view(np.uint32)  # positive floats sort as their bits do
            keys[count] = np.uint64(depth_bits) << np.uint64(32) | np.uint64(index)
            count += 1
            bits &= bits - 1
    return _sort_by_high_word(keys[:count])


@exact_kernel
def blend_tile(
    tile: Tile,
    splats: Float[np.ndarray, "count 16"],
    order: Int[np.ndarray, " overlapping"],
    is_exact: bool,
    is_recorded: bool,
) -> tuple[Float[np.ndarray, "blocks 5 16"], Recording]:
    """Blend the splats in `order`, and return the framebuffer with a recording that is empty unless `is_recorded`.

    Without `is_exact` there is no depth, and whole blocks saturate at APPROXIMATE_MIN_TRANSMITTANCE.
    """
    block_count = tile.rows * tile.columns
    framebuffer = np.zeros((block_count, PLANE_COUNT, WIDTH), single)
    for block in range(block_count):
        store(framebuffer, block * PLANE_COUNT + TRANSMITTANCE_PLANE, repeated(1))
    is_saturated = np.zeros(block_count, np.bool_)
    drawn = np.empty((len(order), 2), np.uint32)
    drawn_count = visit_count = position = 0
    capacity = block_count + is_recorded * min(16 * len(order), 64 * block_count)
    blocks = np.empty(capacity, np.uint16)
    weights = np.empty((capacity, WIDTH), single)
    while True:
        recording = Recording(drawn, blocks, weights)
        position, drawn_count, visit_count = _blend_splats(
            tile,
            splats,
            order,
            is_exact,
            is_recorded,
            framebuffer,
            is_saturated,
            recording,
            position,
            drawn_count,
            visit_count,
        )
        if position == len(order):
            return framebuffer, Recording(drawn[:drawn_count], blocks, weights)
        blocks = _double_capacity(blocks, visit_count)
        weights = _double_capacity(weights, visit_count)


@exact_inlined
def _blend_splats(
    tile: Tile,
    splats: Float[np.ndarray, "count 16"],
    order: Int[np.ndarray, " overlapping"],
    is_exact: bool,
    is_recorded: bool,
    framebuffer: Float[np.ndarray, "blocks 5 16"],
    is_saturated: Bool[np.ndarray, " blocks"],
    recording: Recording,
    first_position: int,
    drawn_count: int,
    visit_count: int,
) -> tuple[int, int, int]:
    """Blend from `first_position` until `recording` is full. Return the next position in `order`, and the counts."""
    drawn, blocks, weights = recording
    min_transmittance = single(0 if is_exact else APPROXIMATE_MIN_TRANSMITTANCE)
    unsaturated_count = len(is_saturated) - is_saturated.sum()
    for position in range(first_position, len(order)):
        if visit_count + len(framebuffer) > len(blocks):
            return position, drawn_count, visit_count
        index = order[position]
        x, y, shear = splats[index, X], splats[index, Y], splats[index, SHEAR]
        red, green, blue = splats[index, RED], splats[index, GREEN], splats[index, BLUE]
        x_precision = splats[index, X_PRECISION]
        opacity = splats[index, SPLAT_OPACITY]
        first_visit = visit_count
        first_row = max(int(splats[index, BOX + TOP]) - tile.top, 0) // BLOCK_SIZE
        end_row = min((int(splats[index, BOX + BOTTOM]) - 1 - tile.top) // BLOCK_SIZE + 1, tile.rows)
        for row in range(first_row, end_row):
            first_column, end_column = _get_column_range(tile, splats, index, row)
            dx, dy = _compute_offsets(tile, x, y, shear, row, first_column - 1)
            y_distance = dy * dy * splats[index, Y_PRECISION]
            for column in range(first_column, end_column):
                dx = dx + BLOCK_SIZE
                block = np.uint64(row * tile.columns + column)
                if is_saturated[block]:
                    continue
                plane = block * PLANE_COUNT
                alpha = _evaluate_gaussian(multiply_add(dx * x_precision, dx, y_distance)) * opacity
                alpha = where(alpha >= MIN_ALPHA, minimum(alpha, MAX_ALPHA), 0)
                before = load(framebuffer, plane + TRANSMITTANCE_PLANE)
                weight = alpha * before
                after = before - weight
                if is_exact:
                    weight = where(after > MIN_TRANSMITTANCE, weight, 0)
                    after = where(after > MIN_TRANSMITTANCE, after, minimum(before, 0 - before))
                    depth = multiply_add(weight, splats[index, DEPTH], load(framebuffer, plane + DEPTH_PLANE))
                    store(framebuffer, plane + DEPTH_PLANE, depth)
                else:
                    after = maximum(after, TRANSMITTANCE_FLOOR)
                store(framebuffer, plane + TRANSMITTANCE_PLANE, after)
                store(framebuffer, plane, multiply_add(weight, red, load(framebuffer, plane)))
                store(framebuffer, plane + 1, multiply_add(weight, green, load(framebuffer, plane + 1)))
                store(framebuffer, plane + 2, multiply_add(weight, blue, load(framebuffer, plane + 2)))
                store(weights, visit_count, weight)
                blocks[np.uint64(visit_count)] = row << 8 | column
                visit_count += is_recorded
                if not any_of(after > min_transmittance):
                    is_saturated[block] = True
                    unsaturated_count -= 1
        drawn[np.uint64(drawn_count), 0] = index
        drawn[np.uint64(drawn_count), 1] = visit_count
        drawn_count += visit_count > first_visit
        if unsaturated_count == 0:
            break
    return len(order), drawn_count, visit_count


@exact_kernel
def backpropagate_tile(
    tile: Tile,
    splats: Float[np.ndarray, "count 16"],
    framebuffer: Float[np.ndarray, "blocks 5 16"],
    recording: Recording,
    pixel_gradients: Float[np.ndarray, "blocks 5 16"],
    is_exact: bool,
) -> Float[np.ndarray, "drawn 16"]:
    """Return the gradient of each drawn splat, from the outputs of `blend_tile`.

    A splat's alpha adds its own color and attenuates the remainder behind it, which is the finished pixel less the
    color blended so far. Without `is_exact`, the depth plane of `pixel_gradients` may hold any per-pixel value, and
    the column DEPTH of the result is the sum of that value times the splat's blending weight.
    """
    drawn, blocks, weights = recording
    state = np.empty((len(framebuffer), 2, WIDTH), single)  # transmittance, and the remainder times its gradient
    for block in range(len(framebuffer)):
        plane = block * PLANE_COUNT
        alpha = 1 - absolute(load(framebuffer, plane + TRANSMITTANCE_PLANE))
        remainder = alpha * load(pixel_gradients, plane + ALPHA_PLANE)
        for channel in range(plane, plane + TRANSMITTANCE_PLANE):
            remainder = multiply_add(load(framebuffer, channel), load(pixel_gradients, channel), remainder)
        store(state, 2 * block, repeated(1))
        store(state, 2 * block + 1, remainder)
    gradients = np.empty((len(drawn), WIDTH), single)
    first_visit = np.uint64(0)
    for position in range(len(drawn)):
        index = drawn[position, 0]
        end_visit = np.uint64(drawn[position, 1])
        splat_red, splat_green, splat_blue = splats[index, RED], splats[index, GREEN], splats[index, BLUE]
        splat_depth = splats[index, DEPTH]
        red = green = blue = depth = weight_sum = repeated(0)
        # Two loops, because all eleven sums would not fit in the registers of AVX2.
        for visit in range(first_visit, end_visit):
            block = (blocks[visit] >> 8) * tile.columns + (blocks[visit] & 255)
            plane = block * PLANE_COUNT
            weight = load(weights, visit)
            red_gradient = load(pixel_gradients, plane)
            green_gradient = load(pixel_gradients, plane + 1)
            blue_gradient = load(pixel_gradients, plane + 2)
            depth_gradient = load(pixel_gradients, plane + DEPTH_PLANE)
            red = multiply_add(weight, red_gradient, red)
            green = multiply_add(weight, green_gradient, green)
            blue = multiply_add(weight, blue_gradient, blue)
            depth = multiply_add(weight, depth_gradient, depth)
            weight_sum = weight_sum + weight

            own = multiply_add(red_gradient, splat_red, load(pixel_gradients, plane + ALPHA_PLANE))
            own = multiply_add(green_gradient, splat_green, own)
            own = multiply_add(blue_gradient, splat_blue, own)
            before = load(state, 2 * block)
            after = maximum(before - weight, TRANSMITTANCE_FLOOR)
            store(state, 2 * block, after)
            differentiable_weight = weight
            if is_exact:
                own = multiply_add(depth_gradient, splat_depth, own)
                differentiable_weight = where(weight < before * MAX_ALPHA, weight, 0)
            remainder = load(state, 2 * block + 1) - own * weight
            store(state, 2 * block + 1, remainder)
            store(weights, visit, (own - remainder / after) * differentiable_weight)  # the gradient by log alpha

        splat_x, splat_y, shear = splats[index, X], splats[index, Y], splats[index, SHEAR]
        moment = x = y = xx = xy = yy = repeated(0)
        for visit in range(first_visit, end_visit):
            dx, dy = _compute_offsets(tile, splat_x, splat_y, shear, blocks[visit] >> 8, blocks[visit] & 255)
            log_alpha_gradient = load(weights, visit)
            along_x = log_alpha_gradient * dx
            along_y = log_alpha_gradient * dy
            moment = moment + log_alpha_gradient
            x = x + along_x
            y = y + along_y
            xx = multiply_add(along_x, dx, xx)
            xy = multiply_add(along_x, dy, xy)
            yy = multiply_add(along_y, dy, yy)
        store(gradients, position, reduce_sums((moment, x, y, xx, xy, yy, red, green, blue, depth, weight_sum)))
        first_visit = end_visit
    return gradients


@exact_kernel
def accumulate_gradients(
    drawn: Int[np.ndarray, "drawn 2"],
    tile_gradients: Float[np.ndarray, "drawn 16"],
    splat_gradients: Float[np.ndarray, "groups 16 16"],
    is_drawn: Bool[np.ndarray, " groups"],
) -> None:
    """Add one tile's gradients to `splat_gradients`. A group is zeroed when it is first set in `is_drawn`."""
    for position in range(len(drawn)):
        index = drawn[position, 0]
        group = index // WIDTH
        if not is_drawn[group]:
            is_drawn[group] = True
            for lane in range(WIDTH):
                store(splat_gradients, group * WIDTH + lane, repeated(0))
        store(splat_gradients, index, load(splat_gradients, index) + load(tile_gradients, position))


@exact_inlined
def _double_capacity(array: np.ndarray, used_count: int) -> np.ndarray:
    larger = np.empty((2 * len(array),) + array.shape[1:], array.dtype)  # noqa: RUF005
    source = array.reshape(-1)
    destination = larger.reshape(-1)
    for index in range(used_count * (array.size // len(array))):
        destination[index] = source[index]
    return larger


@exact_inlined
def _test_overlap(tile: Tile, boxes: Float[np.ndarray, "count 4 16"], index: int) -> int:
    """Return one bit for each of the 16 boxes at `index`, set if it overlaps `tile`."""
    return pack_mask(
        (load(boxes, 4 * index + LEFT) < tile.left + BLOCK_SIZE * tile.columns)
        & (load(boxes, 4 * index + TOP) < tile.top + BLOCK_SIZE * tile.rows)
        & (load(boxes, 4 * index + RIGHT) > tile.left)
        & (load(boxes, 4 * index + BOTTOM) > tile.top)
    )


@exact_inlined
def _get_column_range(tile: Tile, splats: Float[np.ndarray, "count 16"], index: int, row: int) -> tuple[int, int]:
    """Return the first and the end column of the blocks in `row` that a splat may cover."""
    left = splats[index, BOX + LEFT]
    right = splats[index, BOX + RIGHT]
    if right - left > 4 * BLOCK_SIZE:  # a large ellipse leaves much of its box empty
        shear = splats[index, SHEAR]
        dy = single(tile.top + BLOCK_SIZE * row + BLOCK_SIZE // 2) - splats[index, Y]
        center = splats[index, X] + shear * dy
        min_dy = max(abs(dy) - single(BLOCK_RADIUS), single(0))
        narrowing = min_dy * min_dy * splats[index, Y_PRECISION] / splats[index, X_PRECISION]
        half_width = np.sqrt(max(splats[index, HALF_WIDTH] * splats[index, HALF_WIDTH] - narrowing, single(0)))
        half_width += abs(shear) * single(BLOCK_RADIUS)
        left = min(max(center - half_width + single(0.5), left), right)
        right = max(min(center + half_width + single(0.5), right), left)
    first_column = max(int(left) - tile.left, 0) // BLOCK_SIZE
    end_column = min((int(right) - 1 - tile.left) // BLOCK_SIZE + 1, tile.columns)
    return first_column, end_column


@exact_inlined
def _compute_offsets(tile: Tile, x: float, y: float, shear: float, row: int, column: int) -> tuple[Lanes, Lanes]:
    """Return the sheared offsets of one block's pixels from a splat's center."""
    dy = load(LANE_Y, 0) + (single(tile.top + BLOCK_SIZE * row) - y)
    return multiply_add(dy, -shear, load(LANE_X, 0) + (single(tile.left + BLOCK_SIZE * column) - x)), dy


@exact_inlined
def _evaluate_gaussian(squared_distance: Lanes) -> Lanes:
    """Return exp(-squared_distance / 2) to 5e-5 of itself where that exceeds MIN_ALPHA, and less than that beyond."""
    d = minimum(squared_distance, MAX_SQUARED_DISTANCE)
    c0, c1, c2, c3, c4 = GAUSSIAN_POLYNOMIAL
    root = multiply_add(multiply_add(multiply_add(multiply_add(d, c4, c3), d, c2), d, c1), d, c0)
    root = root * root
    root = root * root
    return root * root


@exact_inlined
def _sort_by_high_word(keys: Int[np.ndarray, " count"]) -> Int[np.ndarray, " count"]:
    """Return the low 32 bits of `keys`, in a stable radix sort by their high 32 bits. It overwrites `keys`."""
    mask = np.uint64((1 << RADIX_BITS) - 1)
    offsets = np.zeros((32 // RADIX_BITS, 1 << RADIX_BITS), np.uint32)
    for key in keys:
        for digit in range(32 // RADIX_BITS):
            offsets[digit, key >> np.uint64(32 + RADIX_BITS * digit) & mask] += 1
    buffer = np.empty_like(keys)
    for digit in range(32 // RADIX_BITS):
        start = 0
        max_bucket_size = 0
        for bucket in range(1 << RADIX_BITS):
            bucket_size = offsets[digit, bucket]
            offsets[digit, bucket] = start
            start += bucket_size
            max_bucket_size = max(max_bucket_size, bucket_size)
        if max_bucket_size == len(keys):
            continue
        for key in keys:
            bucket = key >> np.uint64(32 + RADIX_BITS * digit) & mask
            buffer[offsets[digit, bucket]] = key
            offsets[digit, bucket] += 1
        keys, buffer = buffer, keys
    indices = np.empty(len(keys), np.uint32)
    for position in range(len(keys)):
        indices[position] = keys[position]
    return indices
