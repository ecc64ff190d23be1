"""Vectors of float32 or int64 lanes for numba kernels. LLVM maps them to the processor's SIMD registers, of any width.

numba vectorises only loops over memory. These values stay in registers across a loop with irregular accesses. They
support `+`, and for float32 `*`, with a scalar on the right too. An index counts items of a contiguous array and is not
checked.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

type _Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]


class VectorType(types.Type):
    def __init__(self, lane_count: int, dtype: types.Number = types.float32) -> None:
        self.lane_count, self.dtype = lane_count, dtype
        super().__init__(f"{dtype}x{lane_count}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lane_count))


def _emit_address(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value], lane_count: int
) -> ir.Value:
    """A pointer to the items of the array `arguments[0]` from the index `arguments[1]`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    item_type = context.get_data_type(signature.args[0].dtype)
    return builder.bitcast(builder.gep(data, [arguments[1]]), ir.VectorType(item_type, lane_count).as_pointer())


def _emit_broadcast(builder: ir.IRBuilder, value: ir.Value, lane_count: int) -> ir.Value:
    """`value` in every lane, unless it is a vector already."""
    if isinstance(value.type, ir.VectorType):
        return value
    undefined = ir.Constant(ir.VectorType(value.type, lane_count), ir.Undefined)
    lanes = ir.Constant(ir.VectorType(cgutils.int32_t, lane_count), None)
    return builder.shuffle_vector(builder.insert_element(undefined, value, cgutils.int32_t(0)), undefined, lanes)


def _emit_less(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    compare = builder.icmp_signed if isinstance(left.type.element, ir.IntType) else builder.fcmp_ordered
    return compare("<", left, right)


def _define_operation(emit: Callable[..., ir.Value], result: types.Type | None, *operands: types.Type) -> _Intrinsic:
    """An operation on a vector and further vectors or scalars. A `result` of None is that vector's type."""
    vector = operands[0]

    def generate_code(_: BaseContext, builder: ir.IRBuilder, __: Signature, arguments: Sequence[ir.Value]) -> ir.Value:
        return emit(builder, *(_emit_broadcast(builder, argument, vector.lane_count) for argument in arguments))

    operand_types = (vector if isinstance(operand, VectorType) else vector.dtype for operand in operands)
    return (result or vector)(*operand_types), generate_code


@intrinsic(prefer_literal=True)
def load_vector(_: Context, array: types.Array, index: types.Integer, lane_count: types.IntegerLiteral) -> _Intrinsic:
    """Loads `lane_count` items, which must be a constant, of a float32, int64 or int8 array. int8 becomes float32."""
    vector = VectorType(lane_count.literal_value, types.float32 if array.dtype == types.int8 else array.dtype)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        items = builder.load(_emit_address(context, builder, signature, arguments, vector.lane_count), align=1)
        return items if array.dtype == vector.dtype else builder.sitofp(items, context.get_value_type(vector))

    return vector(array, types.int64, lane_count), generate_code


@intrinsic
def store_vector(_: Context, array: types.Array, index: types.Integer, vector: VectorType) -> _Intrinsic:
    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        # The fence emits no instruction. Without it, LLVM 22 turns the store of a minimum into a masked store, which
        # takes several times as long on AMD's processors.
        lanes = ir.VectorType(ir.FloatType(), vector.lane_count * vector.dtype.bitwidth // 32)
        name = f"llvm.arithmetic.fence.v{lanes.count}f32"
        fence = cgutils.get_or_insert_function(builder.module, ir.FunctionType(lanes, [lanes]), name)
        items = builder.bitcast(builder.call(fence, [builder.bitcast(arguments[2], lanes)]), arguments[2].type)
        builder.store(items, _emit_address(context, builder, signature, arguments, vector.lane_count), align=1)

    return types.void(array, types.int64, vector), generate_code


@intrinsic(prefer_literal=True)
def fill_vector(_: Context, value: types.Number, lane_count: types.IntegerLiteral) -> _Intrinsic:
    """A float32 vector of `lane_count` lanes, which must be a constant, that all hold `value`."""

    def generate_code(_: BaseContext, builder: ir.IRBuilder, __: Signature, arguments: Sequence[ir.Value]) -> ir.Value:
        return _emit_broadcast(builder, arguments[0], lane_count.literal_value)

    return VectorType(lane_count.literal_value)(types.float32, lane_count), generate_code


@intrinsic
def select_if_less(_: Context, left: VectorType, right: types.Type, true: types.Type, false: types.Type) -> _Intrinsic:
    """`true if left < right else false`, in each lane."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        return builder.select(_emit_less(builder, *values[:2]), *values[2:])

    return _define_operation(emit, None, left, right, true, false)


@intrinsic
def take_minimum(_: Context, left: VectorType, right: types.Type) -> _Intrinsic:
    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        return builder.select(_emit_less(builder, *values), *values)

    return _define_operation(emit, None, left, right)


@intrinsic
def compute_less_mask(_: Context, left: VectorType, right: types.Type) -> _Intrinsic:
    """A uint64 whose bit `i` is set if `left < right` in lane `i`."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        bits = builder.bitcast(_emit_less(builder, *values), ir.IntType(left.lane_count))
        return builder.zext(bits, ir.IntType(64))

    return _define_operation(emit, types.uint64, left, right)


@intrinsic
def sum_lanes(_: Context, vector: VectorType) -> _Intrinsic:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), value.type])
        name = f"llvm.vector.reduce.fadd.v{vector.lane_count}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [ir.FloatType()(0), value], fastmath=["reassoc"])

    return _define_operation(emit, types.float32, vector)


@intrinsic
def _add_vectors(_: Context, left: VectorType, right: types.Type) -> _Intrinsic:
    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        return builder.add(*values) if left.dtype == types.int64 else builder.fadd(*values, flags=["contract"])

    return _define_operation(emit, None, left, right)


@intrinsic
def _multiply_vectors(_: Context, left: VectorType, right: types.Type) -> _Intrinsic:
    return _define_operation(lambda builder, *values: builder.fmul(*values, flags=["contract"]), None, left, right)


@overload(operator.add, jit_options={"forceinline": True})
@overload(operator.iadd, jit_options={"forceinline": True})
def _overload_addition(left, right):  # type: ignore[no-untyped-def]
    return (lambda left, right: _add_vectors(left, right)) if isinstance(left, VectorType) else None


@overload(operator.mul, jit_options={"forceinline": True})
def _overload_multiplication(left, right):  # type: ignore[no-untyped-def]
    return (lambda left, right: _multiply_vectors(left, right)) if isinstance(left, VectorType) else None
