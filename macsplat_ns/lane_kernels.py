"""Sixteen float32 values as one numba value, which LLVM compiles to whatever vector instructions the processor has.

Numba vectorises only long loops by itself, but most splats cover a few pixels, and stereo weighs 16 planes for a cell.
Arithmetic and comparisons work lane by lane, also with a number on either side.
"""

import math
import operator
from collections.abc import Callable
from itertools import batched, zip_longest
from typing import Any

import numba.extending
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, unpack_tuple
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 16
INTEGER = ir.IntType(32)
FLOATS, INTEGERS, BITS = (ir.VectorType(each, WIDTH) for each in (ir.FloatType(), INTEGER, ir.IntType(1)))

Lanes = Any
intrinsic: Callable[..., Any] = numba.extending.intrinsic


class _Vector(types.Type):
    def __init__(self, name: str, layout: ir.VectorType) -> None:
        super().__init__(name)
        self.layout = layout


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.layout)


LANES, MASK, WORDS = _Vector("lanes", FLOATS), _Vector("mask", BITS), _Vector("words", INTEGERS)


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, INTEGER(0))
    return builder.shuffle_vector(first, first, INTEGERS(None))


def _lowered(build: Callable[..., Any]) -> Callable[..., Any]:
    """`build` gets each number repeated in every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        vectors = [
            value if isinstance(kind, _Vector) else _spread(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return build(builder, *vectors)

    return generate


def _call(builder: Any, name: str, result: ir.Type, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(get_or_insert_function(builder.module, kind, f"llvm.{name}"), values, **options)


def _define(symbol: Callable[..., Any], result: types.Type, build: Callable[..., Any]) -> None:
    """In the caller's own code, so that it is as exact or as fast as the caller."""

    def typer(left: Any, right: Any) -> types.Type | None:
        return result if isinstance(left, _Vector) or isinstance(right, _Vector) else None

    type_callable(symbol)(lambda _: typer)
    for operands in (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector):
        lower_builtin(symbol, *operands)(_lowered(build))


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(sign, left, right)


def _winner(sign: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.select(builder.fcmp_ordered(sign, left, right), left, right)


_define(operator.add, LANES, ir.IRBuilder.fadd)
_define(operator.sub, LANES, ir.IRBuilder.fsub)
_define(operator.mul, LANES, ir.IRBuilder.fmul)
_define(operator.truediv, LANES, ir.IRBuilder.fdiv)
_define(operator.lt, MASK, _comparison("<"))
_define(operator.gt, MASK, _comparison(">"))
_define(operator.le, MASK, _comparison("<="))
_define(operator.ge, MASK, _comparison(">="))
_define(operator.and_, MASK, ir.IRBuilder.and_)


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    return LANES(left, right), _lowered(_winner("<"))


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    return LANES(left, right), _lowered(_winner(">"))


def _each_lane(name: str) -> Any:
    @intrinsic
    def apply(_: Any, lanes: Any) -> Any:
        return LANES(lanes), _lowered(lambda builder, values: _call(builder, f"{name}.v{WIDTH}f32", FLOATS, values))

    return apply


absolute, sqrt, floor = map(_each_lane, ("fabs", "sqrt", "floor"))


@intrinsic
def repeated(_: Any, number: Any) -> Any:
    return LANES(number), _lowered(lambda _, lanes: lanes)


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return LANES(mask, chosen, otherwise), _lowered(ir.IRBuilder.select)


@intrinsic
def any_of(_: Any, mask: Any) -> Any:
    def build(builder: Any, bits: Any) -> Any:
        return _call(builder, f"vector.reduce.or.v{WIDTH}i1", ir.IntType(1), bits)

    return types.boolean(mask), _lowered(build)


@intrinsic
def first_of(_: Any, mask: Any) -> Any:
    """The first lane that is set, or the last if none is."""

    def build(builder: Any, bits: Any) -> Any:
        word = builder.or_(builder.zext(builder.bitcast(bits, ir.IntType(WIDTH)), INTEGER), INTEGER(1 << WIDTH - 1))
        return builder.cttz(word, ir.IntType(1)(0))

    return types.uint32(mask), _lowered(build)


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    def build(builder: Any, values: Any) -> Any:
        name, zero = f"vector.reduce.fadd.v{WIDTH}f32", ir.FloatType()(-0.0)
        return _call(builder, name, ir.FloatType(), zero, values, fastmath=["reassoc"])

    return types.float32(lanes), _lowered(build)


@intrinsic
def least(_: Any, lanes: Any) -> Any:
    def build(builder: Any, values: Any) -> Any:
        return _call(builder, f"vector.reduce.fmin.v{WIDTH}f32", ir.FloatType(), values, fastmath=["nnan"])

    return types.float32(lanes), _lowered(build)


@intrinsic
def exp2(_: Any, lanes: Any) -> Any:
    """For powers from -126 to 127, to within 2e-7 of itself."""

    def build(builder: Any, powers: Any) -> Any:
        whole = _call(builder, f"rint.v{WIDTH}f32", FLOATS, powers)
        rest, series = builder.fsub(powers, whole), FLOATS([0.0] * WIDTH)
        for order in reversed(range(7)):
            term = FLOATS([math.log(2) ** order / math.factorial(order)] * WIDTH)
            series = term if order == 6 else _call(builder, f"fmuladd.v{WIDTH}f32", FLOATS, series, rest, term)
        exponent = builder.shl(builder.fptosi(whole, INTEGERS), INTEGERS([23] * WIDTH))
        return builder.bitcast(builder.add(builder.bitcast(series, INTEGERS), exponent), FLOATS)

    return LANES(lanes), _lowered(build)


@intrinsic
def approximate_log2(_: Any, lanes: Any) -> Any:
    """Return an upper bound of log2 for positive values, at most 0.09 too large, from the bits of the floats."""

    def build(builder: Any, values: Any) -> Any:
        bits = builder.sitofp(builder.bitcast(values, INTEGERS), FLOATS)
        return builder.fadd(builder.fmul(bits, FLOATS([2.0**-23] * WIDTH)), FLOATS([0.087 - 127] * WIDTH))

    return LANES(lanes), _lowered(build)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, as one instruction where the processor has it."""

    def build(builder: Any, *operands: Any) -> Any:
        return _call(builder, f"fmuladd.v{WIDTH}f32", FLOATS, *operands)

    return LANES(left, right, addend), _lowered(build)


@intrinsic
def pack_mask(_: Any, mask: Any) -> Any:
    """Return an integer whose bit i is set where lane i of `mask` is."""

    def build(builder: Any, bits: Any) -> Any:
        return builder.zext(builder.bitcast(bits, ir.IntType(WIDTH)), ir.IntType(64))

    return types.int64(mask), _lowered(build)


def _deinterleave(builder: Any, left: Any, right: Any) -> list[Any]:
    """Return the even and the odd lanes of `left` followed by `right`."""
    return [builder.shuffle_vector(left, right, INTEGERS(list(range(first, 2 * WIDTH, 2)))) for first in (0, 1)]


@intrinsic
def reduce_sums(_: Any, vectors: Any) -> Any:
    """Return a vector whose lane i is the sum of `vectors[i]`, for a tuple of up to 16. The other lanes are 0."""

    def generate(_: Any, builder: Any, __: Any, values: list[Any]) -> Any:
        level = unpack_tuple(builder, values[0])
        for _stage in range(WIDTH.bit_length() - 1):
            pairs = zip_longest(level[::2], level[1::2], fillvalue=FLOATS(None))
            level = [builder.fadd(*_deinterleave(builder, *pair)) for pair in pairs]
        return level[0]

    return LANES(vectors), generate


def _has_rows(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


def _row(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, FLOATS.as_pointer()), [row])


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """Of a contiguous float32 array, read as rows of WIDTH."""

    def generate(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        return builder.load(_row(context, builder, array, *values), align=4)

    return (LANES(array, types.intp), generate) if _has_rows(array) else None


@intrinsic
def store(_: Any, array: Any, row: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: list[Any]) -> None:
        builder.store(values[2], _row(context, builder, array, *values[:2]), align=4)

    return (types.void(array, types.intp, LANES), generate) if _has_rows(array) else None


@intrinsic
def transpose_rows(_: Any, array: Any, first_row: Any) -> Any:
    """Transpose in place the 16 x 16 matrix that starts at `first_row` of a contiguous float32 array."""

    def generate(context: Any, builder: Any, _: Any, values: list[Any]) -> None:
        first = _row(context, builder, array, *values)
        pointers = [builder.gep(first, [INTEGER(row)]) for row in range(WIDTH)]
        rows = [builder.load(pointer, align=4) for pointer in pointers]
        for _stage in range(WIDTH.bit_length() - 1):
            halves = [_deinterleave(builder, *pair) for pair in batched(rows, 2)]
            rows = [even for even, _odd in halves] + [odd for _even, odd in halves]
        for row, pointer in zip(rows, pointers, strict=True):
            builder.store(row, pointer, align=4)

    return (types.void(array, types.intp), generate) if _has_rows(array) else None


@intrinsic
def gather(_: Any, grid: Any, y: Any, x: Any) -> Any:
    """The cells that hold these points, or else the nearest, from a float32 or uint32 array of under 2 GB."""
    result = LANES if grid.dtype == types.float32 else WORDS

    def generate(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        array = context.make_array(grid)(context, builder, values[0])
        offsets, found = INTEGERS(None), result.layout(None)
        axes = zip(values[1:], unpack_tuple(builder, array.shape), unpack_tuple(builder, array.strides), strict=True)
        for place, *sizes in axes:
            side, stride = (_spread(builder, builder.trunc(size, INTEGER)) for size in sizes)
            last = builder.sub(side, INTEGERS([1] * WIDTH))
            place = _winner("<")(builder, _winner(">")(builder, place, FLOATS(None)), builder.sitofp(last, FLOATS))
            # Again, because fast math may let a NaN through.
            index = _call(builder, f"umin.v{WIDTH}i32", INTEGERS, builder.fptosi(place, INTEGERS), last)
            offsets = builder.add(offsets, builder.mul(index, stride))
        # Plain loads are as fast as the gather instruction, which many processors lack.
        start = builder.bitcast(array.data, ir.IntType(8).as_pointer())
        for lane in map(INTEGER, range(WIDTH)):
            cell = builder.gep(start, [builder.zext(builder.extract_element(offsets, lane), ir.IntType(64))])
            found = builder.insert_element(found, builder.load(builder.bitcast(cell, array.data.type)), lane)
        return found

    return result(grid, LANES, LANES), generate


@intrinsic
def bit_field(_: Any, words: Any, shift: Any, length: Any) -> Any:
    """That many bits of each word, as a number."""

    def generate(_: Any, builder: Any, __: Any, values: list[Any]) -> Any:
        mask = builder.sub(builder.shl(INTEGER(1), values[2]), INTEGER(1))
        field = builder.and_(builder.lshr(values[0], _spread(builder, values[1])), _spread(builder, mask))
        return builder.sitofp(field, FLOATS)

    return LANES(WORDS, types.int32, types.int32), generate
