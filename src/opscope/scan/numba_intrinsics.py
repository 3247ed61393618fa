"""Numba decorators and raw-pointer intrinsics. Arrays would add reference counts and index checks, which prevent
vectorization.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

jit_strict = numba.njit(**_JIT_OPTIONS)
# Numba optimizes a function again in each of its callers, so the outer layers are inlined and compiled once.
jit_inline = numba.njit(inline="always", **_JIT_OPTIONS)
jit_reassociate = numba.njit(fastmath={"reassoc", "contract", "nsz"}, **_JIT_OPTIONS)
jit_fastmath = numba.njit(fastmath=True, **_JIT_OPTIONS)


@intrinsic
def as_pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Cast the integer `address` to a pointer to `dtype`."""
    pointer_type = types.CPointer(dtype.instance_type)

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64, dtype), generate_code


@intrinsic(prefer_literal=True)
def allocate_on_stack(_: Any, byte_count: Any) -> Any:
    """Return the address of `byte_count` bytes on the caller's stack."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        allocation = cgutils.alloca_once(builder, ir.IntType(8), size=byte_count.literal_value)
        allocation.align = 64
        return builder.ptrtoint(allocation, ir.IntType(64))

    return types.int64(byte_count), generate_code


@intrinsic
def cast_like(_: Any, values: Any, scalar: Any) -> Any:
    """Cast `scalar` to the element type of `values`, so that float32 loops are not promoted to float64."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.cast(builder, args[1], scalar, values.dtype)

    return values.dtype(values, scalar), generate_code


@intrinsic
def as_pointer_like(_: Any, values: Any, address: Any) -> Any:
    """Cast the integer `address` to the pointer type of `values`."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], context.get_value_type(values))

    return values(values, types.int64), generate_code


def _make_min_max_intrinsic(llvm_name: str) -> Any:
    """Wrap the LLVM intrinsic `llvm_name`. LLVM vectorizes a running minimum or maximum only in this form, which
    assumes no NaN.
    """

    @intrinsic
    def emit_min_max_intrinsic(_: Any, a: Any, b: Any) -> Any:
        def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            operand_type = args[0].type
            function = builder.module.declare_intrinsic(
                llvm_name, [operand_type], ir.FunctionType(operand_type, [operand_type, operand_type])
            )
            return builder.call(function, args, fastmath=("nnan", "nsz"))

        return a(a, a), generate_code

    return emit_min_max_intrinsic


fast_min, fast_max = _make_min_max_intrinsic("llvm.minnum"), _make_min_max_intrinsic("llvm.maxnum")


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), int32(0), int32(2), int32(1)])

    return types.none(types.int64), generate_code


@intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Any:
    """Atomically add one to `counter[0]` and return its previous value."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), generate_code
