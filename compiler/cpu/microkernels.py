"""One record for each multiply-add instruction. The register tile and the packing follow from it.

Every instruction works on 32-bit *words*. A word holds a group of values that are neighbours along
the depth: one float32, two 16-bit values or four bytes. In each lane, the instruction multiplies
two words value by value, and adds the products to a sum.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.builder import Expr
from trimfleet.compiler.target import Target
from trimfleet.core.precision import Precision

Instruction = Callable[[Expr, Expr, Expr], Expr]
"""From the left words, the right words and the sums, to the new sums."""
WORD_BYTES = 4
BFLOAT16_BITS = "uint16"
"""The type that bfloat16 values are held in, since TVM has no vectors of them."""


@dataclass(frozen=True)
class Microkernel:
    """One multiply-add instruction, as a record.

    `left`, `right` and `sum` are the types of the operands' values and of the sums.

    It needs one of the instruction-set `levels`, if any are named, and the CPU `flags`. It uses
    `spare` registers beside the tile's own. `llvm` defines functions that the instruction calls.
    Without an `instruction`, it is portable arithmetic that any CPU runs. A `seven_bit` one is
    exact only for workloads that are.
    """

    name: str
    precision: Precision
    left: str
    right: str
    sum: str
    instruction: Instruction | None = None
    levels: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    spare: int = 0
    llvm: str = ""
    seven_bit: bool = False

    @property
    def group(self) -> int:
        """How many values a word holds."""
        return WORD_BYTES // np.dtype(self.left).itemsize

    @property
    def word(self) -> str:
        """The type that words are loaded as."""
        return "float32" if self.left == "float32" else "int32"

    def portable(self) -> "Microkernel":
        """The twin that any CPU runs: the same packing and results, without the instruction."""
        return dataclasses.replace(self, instruction=None, levels=(), flags=(), llvm="")

    def builds_for(self, target: Target) -> bool:
        return not self.levels or target.isa in self.levels

    def runs_on(self, target: Target) -> bool:
        return self.builds_for(target) and target.extensions.issuperset(self.flags)

    def multiply_add(self, left: Expr, right: Expr, sums: Expr) -> Expr:
        if self.instruction:
            return self.instruction(left, right, sums)
        for place in range(self.group):
            a, b = _value_in(left, self.left, place), _value_in(right, self.right, place)
            sums = ir.fma(a, b, sums) if self.sum == "float32" else sums + a * b
        return sums


def _value_in(words: Expr, dtype: str, place: int) -> Expr:
    """The value at one place of each word, as an int32 or a float32."""
    bits = 8 * np.dtype(dtype).itemsize
    if bits == 32:
        return words
    value = ir.cast(words >> (bits * place), dtype)
    if dtype == BFLOAT16_BITS:
        return ir.reinterpreted(ir.cast(value, "uint32") << 16, "float32")
    return ir.cast(value, "int32")


def _on_bytes(intrinsic: str) -> Instruction:
    def instruction(left: Expr, right: Expr, sums: Expr) -> Expr:
        operands = (ir.reinterpreted(words, "int8") for words in (left, right))
        return tirx.call_llvm_pure_intrin(ir.type_of(sums), intrinsic, sums, *operands)

    return instruction


def _pmaddwd(left: Expr, right: Expr, sums: Expr) -> Expr:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[ir.lanes_of(sums)]
    operands = (ir.reinterpreted(words, "int16") for words in (left, right))
    return sums + tirx.call_llvm_pure_intrin(ir.type_of(sums), f"llvm.x86.{name}", *operands)


def _pmaddubsw(left: Expr, right: Expr, sums: Expr) -> Expr:
    lanes = ir.lanes_of(sums)
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
    operands = (ir.reinterpreted(words, "int8") for words in (left, right))
    pairs = tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", f"llvm.x86.{name}", *operands)
    return _pmaddwd(pairs, ir.splat(tirx.const(1, "int16"), 2 * lanes), sums)


def _dpbf16ps(left: Expr, right: Expr, sums: Expr) -> Expr:
    return tirx.call_pure_extern(ir.type_of(sums), "dpbf16ps", sums, left, right)


# TVM's code generator crashes on a vector of bfloat16, so LLVM's own language makes the call.
_DPBF16PS = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @dpbf16ps(<16 x float> %sums, <16 x i32> %left, <16 x i32> %right) {
  %a = bitcast <16 x i32> %left to <32 x bfloat>
  %b = bitcast <16 x i32> %right to <32 x bfloat>
  %new = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %sums, <32 x bfloat> %a, <32 x bfloat> %b)
  ret <16 x float> %new
}
"""
_V3, _V4 = "x86-64-v3", "x86-64-v4"

FMA = Microkernel("fma", Precision.FLOAT32, "float32", "float32", "float32")
INT32 = Microkernel("int32", Precision.INT8, "int32", "int32", "int32", spare=1)
AVX512_VNNI = Microkernel(
    "avx512_vnni",
    Precision.INT8,
    *("uint8", "int8", "int32"),
    _on_bytes("llvm.x86.avx512.vpdpbusd.512"),
    levels=(_V4,),
    flags=("avx512_vnni",),
)
AVX_VNNI = Microkernel(
    "avx_vnni",
    Precision.INT8,
    *("uint8", "int8", "int32"),
    _on_bytes("llvm.x86.avx512.vpdpbusd.256"),
    levels=(_V3,),
    flags=("avx_vnni",),
)
# It adds two products in 16 bits, where those of larger weights would saturate.
PMADDUBSW = Microkernel(
    "pmaddubsw",
    Precision.INT8,
    *("uint8", "int8", "int32"),
    _pmaddubsw,
    levels=(_V4, _V3, "x86-64-v2"),
    spare=1,
    seven_bit=True,
)
PMADDWD = Microkernel(
    "pmaddwd",
    Precision.INT8,
    *("int16", "int16", "int32"),
    _pmaddwd,
    levels=(_V4, _V3, "x86-64-v2", "x86-64"),
    spare=1,
)
SDOT = Microkernel(
    "sdot",
    Precision.INT8,
    *("int8", "int8", "int32"),
    _on_bytes("llvm.aarch64.neon.sdot"),
    levels=("armv8-a",),
    flags=("asimddp",),
)
AVX512_BF16 = Microkernel(
    "avx512_bf16",
    Precision.BFLOAT16,
    *(BFLOAT16_BITS, BFLOAT16_BITS, "float32"),
    _dpbf16ps,
    levels=(_V4,),
    flags=("avx512_bf16",),
    llvm=_DPBF16PS,
)

MICROKERNELS = (FMA, AVX512_VNNI, AVX_VNNI, SDOT, PMADDUBSW, PMADDWD, INT32, AVX512_BF16)
"""Within each precision, the fastest comes first."""


def fastest(precision: Precision, target: Target, *, seven_bit: bool = False) -> Microkernel | None:
    exact = (each for each in MICROKERNELS if seven_bit or not each.seven_bit)
    usable = (each for each in exact if each.runs_on(target))
    return next((each for each in usable if each.precision is precision), None)
