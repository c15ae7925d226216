"""Emits the loop that multiplies rounded rows by one panel of a block-quantized weight.

It is the only code that is compiled for each type of weight. It unpacks a block's codes into registers once, and
then passes over all the rows, so one loop serves any batch. For each row and output, the blocks come in order:

    dot  = sum((code - zero) * value)      exact in int32, and so in float32
    term = scale * dot - offset * sum(value)
    sum  = fma(term, the row's scale for the block, sum)

Where factors span half a block, `term` adds up both halves. No step depends on the batch or the instruction set.
"""

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.block_layout import (
    BLOCK_PANEL,
    LINE_BYTES,
    QUADS,
    RECORD_HALF_SUMS,
    RECORD_SCALE,
    RECORD_SUM,
    RECORD_WORDS,
    BlockLayout,
    FactorType,
)
from kvbaton.kernels.cpu.dot import DOTS, I16, PlainDot, filled
from kvbaton.kernels.cpu.panels import CACHE_LINE, unrolled_loop
from kvbaton.kernels.cpu.simd import I32, Pointer
from kvbaton.kernels.cpu.words import CPU_NAME
from kvbaton.rounding import cdiv

PREFETCH_BYTES = 8192  # how far ahead the codes are fetched
# Each is a distance and a locality. A Zen can fetch the codes as non-temporal, so that they do not push the pages and
# Python out of the L3 cache. Elsewhere such lines may be gone before their use, so they go to the L2 and then the L1.
_PREFETCHES = [(PREFETCH_BYTES, 0)] if CPU_NAME.startswith("znver") else [(PREFETCH_BYTES, 2), (1024, 3)]
_INDEX = cgutils.intp_t
_FLOAT = ir.FloatType()


class PanelArgs(NamedTuple):
    layout: Any  # a `BlockLayout`
    instruction_set: Any
    codes: Pointer  # of block `first`
    factors: Pointer  # the panel's row
    blocks: int  # that the matrix has
    first: int
    end: int
    records: Pointer  # of the first row, in block 0
    records_stride: int  # from one block to the next
    rows: int
    next_codes: Pointer  # these two are of the panel that the thread will read next, and are only prefetched
    next_factors: Pointer


class _Weights(NamedTuple):
    """Holds one block of one vector of outputs, in registers."""

    output: ir.Value  # the first one, within the panel
    quads: list[ir.Value]
    scales: list[ir.Value]  # for each part of the block, or none
    offsets: list[ir.Value]


class _PanelEmitter:
    def __init__(self, dot: PlainDot, layout: BlockLayout, args: PanelArgs, sums: ir.Value) -> None:
        self._builder = dot.builder
        self._dot = dot
        self._layout = layout
        self._args = args
        self._sums = sums
        self._floats = ir.VectorType(_FLOAT, dot.lanes)
        self._sum_words = [RECORD_SUM] if layout.parts == 1 else [RECORD_HALF_SUMS, RECORD_HALF_SUMS + 1]
        self._factor_starts = [args.factors]
        for factor in layout.factors[:-1]:
            inputs = self._times(args.blocks, ROUNDING_BLOCK)
            spans = self._builder.udiv(self._builder.add(inputs, _INDEX(factor.span - 1)), _INDEX(factor.span))
            size = self._times(spans, BLOCK_PANEL * factor.itemsize)
            self._factor_starts.append(self._builder.gep(self._factor_starts[-1], [size]))

    def _times(self, value: ir.Value, constant: int) -> ir.Value:
        return self._builder.mul(value, _INDEX(constant))

    def _load(self, pointer: ir.Value, offset: ir.Value, kind: ir.Type) -> ir.Value:
        address = self._builder.gep(pointer, [offset])
        return self._builder.load(self._builder.bitcast(address, kind.as_pointer()), align=1)

    def emit(self) -> None:
        builder = self._builder
        args = self._args
        width = self._dot.lanes * self._dot.vectors
        with unrolled_loop(builder, builder.sub(args.end, args.first), 1) as step:
            block = builder.add(args.first, step)
            codes = builder.gep(args.codes, [self._times(step, self._layout.bits * BLOCK_PANEL)])
            records = builder.gep(args.records, [builder.mul(block, args.records_stride)])
            self._prefetch(step)
            with unrolled_loop(builder, _INDEX(BLOCK_PANEL // width), 1) as turn:
                first = self._times(turn, width)
                outputs = [builder.add(first, _INDEX(lane)) for lane in range(0, width, self._dot.lanes)]
                self._multiply_rows([self._unpack(codes, block, output) for output in outputs], records)

    def _prefetch(self, step: ir.Value) -> None:
        """Fetches later codes, which may be the next panel's, and this block's share of the next panel's factors."""
        builder = self._builder
        args = self._args
        block_words = self._layout.bits * BLOCK_PANEL
        length = self._times(builder.sub(args.end, args.first), block_words)
        for distance, locality in _PREFETCHES:
            ahead = builder.add(self._times(step, block_words), _INDEX(distance // 4))
            in_own = builder.gep(args.codes, [ahead])
            in_next = builder.gep(args.next_codes, [builder.sub(ahead, length)])
            later = builder.select(builder.icmp_signed("<", ahead, length), in_own, in_next)
            for offset in range(0, self._layout.bits * LINE_BYTES, CACHE_LINE):
                simd.emit_prefetch(builder, later, offset, locality)
        share = sum(cdiv(BLOCK_PANEL * ROUNDING_BLOCK * kind.itemsize, kind.span) for kind in self._layout.factors)
        next_factors = builder.gep(args.next_factors, [self._times(step, share)])
        for offset in range(0, share, CACHE_LINE):
            simd.emit_prefetch(builder, next_factors, offset, _PREFETCHES[0][1])

    def _unpack(self, codes: ir.Value, block: ir.Value, output: ir.Value) -> _Weights:
        builder = self._builder
        layout = self._layout
        scales = []
        offsets = []
        for part in range(layout.parts):
            first_input = builder.add(self._times(block, ROUNDING_BLOCK), _INDEX(part * ROUNDING_BLOCK // 2))
            stored = zip(layout.factors, self._factor_starts, strict=False)
            values = [self._factor(kind, start, first_input, output) for kind, start in stored]
            if layout.scales:
                scales.append(reduce(builder.fmul, values[: len(layout.scales)]))
            if layout.offsets:
                offsets.append(reduce(builder.fmul, values[len(layout.scales) :]))
            if layout.zero_points:
                offsets.append(reduce(builder.fmul, values))
        quads = [self._quad(codes, number, output) for number in range(QUADS)]
        return _Weights(output, quads, scales, offsets)

    def _quad(self, codes: ir.Value, number: int, output: ir.Value) -> ir.Value:
        builder = self._builder
        words = self._dot.words
        fields = []
        for plane in self._layout.planes:
            field, line = divmod(number, plane.width)
            word = self._load(codes, builder.add(output, _INDEX((plane.first_bit + line) * BLOCK_PANEL)), words)
            distance = field * plane.width - plane.first_bit
            shift = builder.lshr if distance > 0 else builder.shl
            mask = 0x01010101 * (2**plane.width - 1) << plane.first_bit
            fields.append(builder.and_(shift(word, filled(words, abs(distance))), filled(words, mask)))
        quad = reduce(builder.or_, fields)
        return self._dot.look_up(self._layout.table, quad) if self._layout.table else quad

    def _factor(self, kind: FactorType, start: ir.Value, first_input: ir.Value, output: ir.Value) -> ir.Value:
        builder = self._builder
        span = builder.udiv(first_input, _INDEX(kind.span))
        offset = self._times(builder.add(self._times(span, BLOCK_PANEL), output), kind.itemsize)
        bits = self._load(start, offset, ir.VectorType(ir.IntType(8 * kind.itemsize), self._dot.lanes))
        return _widen(builder, bits, kind.dtype)

    def _multiply_rows(self, weights: list[_Weights], records: ir.Value) -> None:
        builder = self._builder
        rows = self._args.rows
        height = cdiv(self._dot.chains, len(weights) * self._layout.parts)
        with unrolled_loop(builder, builder.udiv(rows, _INDEX(height)), 1) as turn:
            self._multiply_tile(weights, records, self._times(turn, height), height)
        if height > 1:
            left = builder.urem(rows, _INDEX(height))
            with unrolled_loop(builder, left, 1) as turn:
                self._multiply_tile(weights, records, builder.add(builder.sub(rows, left), turn), 1)

    def _multiply_tile(self, weights: list[_Weights], records: ir.Value, first_row: ir.Value, height: int) -> None:
        builder = self._builder
        first_record = builder.gep(records, [self._times(first_row, RECORD_WORDS)])
        # The next block's records are too far on for the processor to foresee.
        later = builder.gep(first_record, [self._args.records_stride])
        for offset in range(0, height * 4 * RECORD_WORDS, CACHE_LINE):
            simd.emit_prefetch(builder, later, offset, 3)

        def word(row: int, number: int, kind: ir.Type = I32) -> ir.Value:
            return self._dot.broadcast(self._load(first_record, _INDEX(row * RECORD_WORDS + number), kind))

        dots = self._dots(weights, word, height)
        for row in range(height):
            row_scale = word(row, RECORD_SCALE, _FLOAT)
            negated_sums = [builder.sitofp(word(row, number), self._floats) for number in self._sum_words]
            first_sum = self._times(builder.add(first_row, _INDEX(row)), BLOCK_PANEL)
            for own, own_dots in zip(weights, dots[row], strict=True):
                place = builder.gep(self._sums, [builder.add(first_sum, own.output)])
                total = builder.bitcast(place, self._floats.as_pointer())
                term = self._term(own, own_dots, negated_sums)
                builder.store(self._fma(term, row_scale, builder.load(total, align=4)), total, align=4)

    def _dots(
        self, weights: list[_Weights], word: Callable[[int, int], ir.Value], height: int
    ) -> list[list[list[ir.Value]]]:
        """Returns the integer sums as `[row][vector][part]`. They advance in turn, so that none waits for itself."""
        dot = self._dot
        dots = [[[filled(dot.words, 0) for _ in self._sum_words] for _ in weights] for _ in range(height)]
        size = QUADS // self._layout.parts
        step = min(size, dot.quads_at_once)
        for start, row, part in product(range(0, size, step), range(height), range(self._layout.parts)):
            quads = range(part * size + start, part * size + start + step)
            values = [word(row, quad) for quad in quads]
            for own, own_dots in zip(weights, dots[row], strict=True):
                own_dots[part] = dot.add_products(own_dots[part], [own.quads[quad] for quad in quads], values)
        zero = filled(dot.words, self._layout.zero - dot.centre)
        for row, (part, number) in product(range(height), enumerate(self._sum_words)):
            correction = self._builder.mul(word(row, number), zero)
            for own_dots in dots[row]:
                own_dots[part] = self._builder.add(own_dots[part], correction)
        return dots

    def _term(self, weights: _Weights, integer_dots: list[ir.Value], negated_sums: list[ir.Value]) -> ir.Value:
        builder = self._builder
        dots = [builder.sitofp(dot, self._floats) for dot in integer_dots]
        if not weights.scales:
            return dots[0]
        term = builder.fmul(weights.scales[0], dots[0])
        if len(dots) == 2:
            term = self._fma(weights.scales[1], dots[1], term)
        for offset, negated_sum in zip(weights.offsets, negated_sums, strict=False):
            term = self._fma(offset, negated_sum, term)
        return term

    def _fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return simd.call(self._builder, f"llvm.fma.v{self._dot.lanes}f32", self._floats, a, b, c)


def _widen(builder: ir.IRBuilder, bits: ir.Value, dtype: str) -> ir.Value:
    """Converts a vector of a factor's bits to float32."""
    floats, halves, words, shorts = (
        ir.VectorType(element, bits.type.count) for element in (_FLOAT, ir.HalfType(), I32, I16)
    )
    match dtype:
        case "float32":
            return builder.bitcast(bits, floats)
        case "float16":
            return builder.fpext(builder.bitcast(bits, halves), floats)
        case "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(bits, words), filled(words, 16)), floats)
        case "int8":
            return builder.sitofp(bits, floats)
        case "uint8":
            return builder.uitofp(bits, floats)
        case "float8_e8m0fnu":
            return builder.bitcast(builder.shl(builder.zext(bits, words), filled(words, 23)), floats)
        case "float8_e4m3fn":  # in the places of a float16, its bits mean its value over 256
            shifted = builder.shl(builder.sext(bits, shorts), filled(shorts, 7))
            small = _widen(builder, builder.and_(shifted, filled(shorts, ~0x4000)), "float16")
            return builder.fmul(small, filled(floats, 256.0))
    raise TypeError(f"a factor cannot be {dtype}")


@intrinsic
def _multiply(typing: Any, arguments: Any, sums: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        kinds = PanelArgs(*arguments)
        layout = kinds.layout.member
        dot = DOTS[kinds.instruction_set.member](builder, layout.largest_code)
        _PanelEmitter(dot, layout, PanelArgs(*cgutils.unpack_tuple(builder, values[0])), values[1]).emit()

    return types.void(arguments, sums), emit


def multiply_panel(arguments: Pointer, task: int, sums: Pointer) -> None:
    """Adds the products to `sums[rows, BLOCK_PANEL]`. Other kernels call this one, by its address."""
    _multiply(arguments[0], sums)
