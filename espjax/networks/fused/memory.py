"""Masked loads and stores between a GPU's main memory and a kernel's registers.

Pallas moves whole, aligned tiles, so it could read a [64, 3] matrix only from a padded copy.
Here each thread moves single numbers, which leaves parameters and gradients in their own shapes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

Ref = Any  # Pallas's references and their views share no public type

_LOADS = {
    "float32": "mov.f32 $0, 0.0; @p ld.global.nc.f32 $0, [$1];",
    "uint8": ".reg .u32 n; mov.u32 n, 0; @p ld.global.nc.u8 n, [$1]; cvt.rn.f32.u32 $0, n;",
}
_STORE = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p st.global.f32 [$0], $2; }"
_GLOBAL = 1  # LLVM's address space for main memory
_READ_ONLY: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}


def layout(rank: int) -> Any:
    """The register layout of a tile (rank 2), or of one number for each of its rows (rank 1)."""
    return plgpu.Layout.WGMMA if rank == 2 else plgpu.Layout.WGMMA.reduce(1)


def gather(ref: Ref, offsets: jax.Array, inside: jax.Array) -> jax.Array:
    """`where(inside, ref.ravel()[offsets], 0)` as float32, from an array that is only read."""
    held = layout(offsets.ndim)
    code = f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; {_LOADS[ref.dtype.name]} }}"
    result = plgpu.ShapeDtypeStruct(offsets.shape, jnp.float32, held)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**_READ_ONLY), held, held), return_type=result)
    def load(_: Any, ref: ir.Value, offsets: Any, inside: Any) -> mgpu.FragmentedArray:
        number = ir.F32Type.get()
        loaded = [
            llvm.inline_asm(number, operands, code, "=f,l,r")
            for operands in zip(_addresses(ref, offsets), _elements(inside), strict=True)
        ]
        groups = np.array(loaded, object).reshape(offsets.registers.size, -1)
        kind = ir.VectorType.get(groups.shape[1:], number)
        registers = np.array([vector.from_elements(kind, list(g)) for g in groups], object)
        return mgpu.FragmentedArray(
            _registers=registers.reshape(offsets.registers.shape),
            _layout=offsets.layout,
            _is_signed=None,
        )

    return load(ref, offsets, inside.astype(jnp.int32))


def scatter(ref: Ref, offsets: jax.Array, inside: jax.Array, values: jax.Array) -> None:
    """`ref.ravel()[offsets[inside]] = values[inside]`, for a float32 array."""
    held = layout(offsets.ndim)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), held, held, held))
    def store(_: Any, ref: ir.Value, offsets: Any, inside: Any, values: Any) -> None:
        void = ir.Type.parse("!llvm.void")
        each = zip(_addresses(ref, offsets), _elements(inside), _elements(values), strict=True)
        for operands in each:
            llvm.inline_asm(void, operands, _STORE, "l,r,f", has_side_effects=True)

    store(ref, offsets, inside.astype(jnp.int32), values)


def _elements(array: Any) -> list[ir.Value]:
    """The numbers that one thread holds."""
    return [
        vector.extract(register, [], [index])
        for register in array.registers.flat
        for index in range(array.layout.vector_length)
    ]


def _addresses(ref: ir.Value, offsets: mgpu.FragmentedArray) -> list[ir.Value]:
    start = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL), mgpu.utils.memref_ptr(ref))
    kind = ir.MemRefType(ref.type).element_type
    return [mgpu.utils.getelementptr(start, [at], kind) for at in _elements(offsets)]
