"""Emits exact sums of products of bytes, with each instruction set's own instructions.

Each 32-bit lane is one output, and holds a quad of unsigned codes. It is multiplied by a quad of int8 values from
-127 to 127, which is the same for every lane. Integer sums are exact, so every instruction set gives the same result.
"""

from collections.abc import Sequence
from enum import Enum, auto
from functools import reduce

from llvmlite import binding, ir

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.simd import I32
from kvbaton.kernels.cpu.words import HAS_AVX2, HAS_AVX_VNNI, HAS_VNNI

I8 = ir.IntType(8)
I16 = ir.IntType(16)
_INT16_MAX = 2**15 - 1


class InstructionSet(Enum):
    VNNI = auto()  # of AVX-512
    AVX_VNNI = auto()
    AVX2 = auto()
    PLAIN = auto()  # portable IR


def runnable_instruction_sets() -> list[InstructionSet]:
    """Returns those that this processor has, with the fastest first."""
    has = {
        InstructionSet.VNNI: HAS_VNNI,
        InstructionSet.AVX_VNNI: HAS_AVX_VNNI,
        InstructionSet.AVX2: HAS_AVX2,
        InstructionSet.PLAIN: True,
    }
    return [instruction_set for instruction_set in InstructionSet if has[instruction_set]]


def filled(kind: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(kind, [value] * kind.count)


class PlainDot:
    """Multiplies in 32 bits, a byte at a time. The other instruction sets override what they do faster."""

    lanes = 8
    vectors = 1  # of outputs, whose codes for a whole block stay in registers while the rows pass
    chains = 1  # of sums, which must advance together to keep the multipliers busy
    quads_at_once = 8  # that `add_products` is best given

    def __init__(self, builder: ir.IRBuilder, largest_code: int) -> None:
        self.builder = builder
        self.words = ir.VectorType(I32, self.lanes)
        self.bytes = ir.VectorType(I8, 4 * self.lanes)
        self.largest_code = largest_code
        self.centre = 0  # is taken off each code before it is multiplied

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        return simd.broadcast(self.builder, scalar, self.lanes)

    def look_up(self, table: Sequence[int], codes: ir.Value) -> ir.Value:
        """Replaces each 4-bit code by its byte of the table."""
        builder = self.builder
        indices = builder.bitcast(codes, self.bytes)
        choices = [filled(self.bytes, entry) for entry in table]
        for bit in 1, 2, 4, 8:
            is_set = builder.icmp_unsigned("!=", builder.and_(indices, filled(self.bytes, bit)), filled(self.bytes, 0))
            choices = [builder.select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
        return builder.bitcast(choices[0], self.words)

    def add_products(self, total: ir.Value, codes: Sequence[ir.Value], values: Sequence[ir.Value]) -> ir.Value:
        """Adds the products of each vector of `codes` with the quad of `values`, which is in every lane."""
        builder = self.builder
        for code_quad, value_quad in zip(codes, values, strict=True):
            for bit in 0, 8, 16, 24:
                code = builder.and_(builder.lshr(code_quad, filled(self.words, bit)), filled(self.words, 255))
                value = builder.ashr(builder.shl(value_quad, filled(self.words, 24 - bit)), filled(self.words, 24))
                total = builder.add(total, builder.mul(code, value))
        return total


class _X86Dot(PlainDot):
    shuffle_bytes = "llvm.x86.avx2.pshuf.b"

    def look_up(self, table: Sequence[int], codes: ir.Value) -> ir.Value:
        entries = ir.Constant(self.bytes, list(table) * (self.bytes.count // len(table)))
        indices = self.builder.bitcast(codes, self.bytes)
        return self.builder.bitcast(
            simd.call(self.builder, self.shuffle_bytes, self.bytes, entries, indices), self.words
        )


class Avx2Dot(_X86Dot):
    """Multiplies with `vpmaddubsw`, whose sums of two products saturate at 16 bits.

    As many of its results are added in 16 bits as cannot overflow. Codes above 128 could overflow even one, so they
    are centred, and their signs are moved to the values.
    """

    def __init__(self, builder: ir.IRBuilder, largest_code: int) -> None:
        super().__init__(builder, largest_code)
        self._shorts = ir.VectorType(I16, 2 * self.lanes)
        if largest_code > 128:
            self.centre = 128
            self.largest_code = 128

    def add_products(self, total: ir.Value, codes: Sequence[ir.Value], values: Sequence[ir.Value]) -> ir.Value:
        builder = self.builder
        pairs = list(map(self._pairs, codes, values))
        at_once = _INT16_MAX // (2 * 127 * self.largest_code)
        for first in range(0, len(pairs), at_once):
            shorts = reduce(builder.add, pairs[first : first + at_once])
            widened = simd.call(builder, "llvm.x86.avx2.pmadd.wd", self.words, shorts, filled(self._shorts, 1))
            total = builder.add(total, widened)
        return total

    def _pairs(self, codes: ir.Value, values: ir.Value) -> ir.Value:
        builder = self.builder
        codes = builder.bitcast(codes, self.bytes)
        values = builder.bitcast(values, self.bytes)
        if self.centre:
            signed = builder.xor(codes, filled(self.bytes, self.centre))
            codes = simd.call(builder, "llvm.x86.avx2.psign.b", self.bytes, signed, signed)
            values = simd.call(builder, "llvm.x86.avx2.psign.b", self.bytes, values, signed)
        return simd.call(builder, "llvm.x86.avx2.pmadd.ub.sw", self._shorts, codes, values)


class AvxVnniDot(_X86Dot):
    """Multiplies with `vpdpbusd`, which takes four cycles. Two can start in each."""

    chains = 4  # are all that the 16 registers leave room for
    quads_at_once = 1

    def add_products(self, total: ir.Value, codes: Sequence[ir.Value], values: Sequence[ir.Value]) -> ir.Value:
        builder = self.builder
        operand = self.bytes if binding.llvm_version_info[0] >= 22 else self.words
        for pair in zip(codes, values, strict=True):
            operands = (builder.bitcast(vector, operand) for vector in pair)
            total = simd.call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", self.words, total, *operands)
        return total


class VnniDot(AvxVnniDot):
    lanes = 16
    vectors = 2
    chains = 8
    shuffle_bytes = "llvm.x86.avx512.pshuf.b.512"


DOTS: dict[InstructionSet, type[PlainDot]] = {
    InstructionSet.VNNI: VnniDot,
    InstructionSet.AVX_VNNI: AvxVnniDot,
    InstructionSet.AVX2: Avx2Dot,
    InstructionSet.PLAIN: PlainDot,
}
