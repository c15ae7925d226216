"""Reads what the compiler made of a kernel."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

from gpu_checks.control_flow import reached, successors
from gpu_checks.wgmma import overwrites_in_flight
from kvbaton.kernels.triton.common import triton

_MATMUL = re.compile(r"\b(HMMA|QMMA|[HQ]GMMA|UTC[HQ]MMA)\b")
_SCHEDULERS = 4  # of an SM. Each issues one warp's instruction a cycle


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    tensor_cores: bool
    unswizzled_operands: int
    serialized: bool  # ptxas waits after each wgmma
    overwritten_operands: int  # instructions that write a register which a wgmma in flight reads
    # Of the main loop: the one with the matmuls. Without one, of the whole kernel.
    blocking_loads: int
    wide_bytes: int  # that the program loads 16 at a time
    issue_cycles: float


def _main_loop(lines: list[str]) -> list[str]:
    """The lines that a matmul leads to, and that lead back to it. They need not be adjacent."""
    forward, backward = successors(lines), [list[int]() for _ in lines]
    for number, targets in enumerate(forward):
        for target in targets:
            backward[target].append(number)
    loops = [set[int]()]
    for number, line in enumerate(lines):
        if _MATMUL.search(line) and not any(number in loop for loop in loops):
            loops.append(reached(number, forward) & reached(number, backward))
    return [lines[number] for number in sorted(max(loops, key=len))] or lines


def _unswizzled_operands(ir: str) -> int:
    plain = re.findall(r"^(#shared\d*) = .*(?:maxPhase = 1,|swizzlingByteWidth = 0)", ir, re.MULTILINE)
    reads = re.findall(r"^.*(?:local_load.*dot_op|warp_group_dot |tc_gen5_mma ).*$", ir, re.MULTILINE)
    matrices = (name for read in reads for name in re.findall(r"memdesc<\d+x\d+x\w+, (#shared\d*),", read))
    return sum(name in plain for name in matrices)


def reduction_layouts(compiled: Any, rows: int, columns: int) -> set[str]:
    """Returns how threads divide each float32 tile of that shape that a kernel reduces. That orders its sums."""
    ir = compiled.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", ir, re.MULTILINE))
    return {layouts[name] for name in re.findall(rf"}}\) : \(tensor<{rows}x{columns}xf32, (#\w+)>\)", ir)}


def read_machine_code(compiled: Any) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        code = ""
        if "tt.dot" in compiled.asm["ttir"] or compiled.name == "top_k":  # disassembling is slow
            command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
            code = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    figures, warps = dict(re.findall(r"(REG|STACK):(\d+)", usage)), compiled.metadata.num_warps
    loop = [line for line in _main_loop(code.splitlines()) if re.match(r"\s+/\*[0-9a-f]+\*/", line)]
    body = "\n".join(loop)
    return MachineCode(
        registers=int(figures["REG"]),
        spilled_bytes=int(figures["STACK"]),
        shared_bytes=compiled.metadata.shared,
        tensor_memory_columns=getattr(compiled.metadata, "tmem_size", None) or 0,
        tensor_cores=bool(_MATMUL.search(body)),
        unswizzled_operands=_unswizzled_operands(compiled.asm["ttgir"]),
        serialized=body.count("WARPGROUP.DEPBAR") >= body.count("GMMA") > 1,
        overwritten_operands=len(overwrites_in_flight(code.splitlines())),
        blocking_loads=len(re.findall(r"\bLDG\b", body)),
        wide_bytes=len(re.findall(r"\bLDG(?:STS)?\.\S*128", body)) * 16 * 32 * warps,
        issue_cycles=len(loop) * warps / _SCHEDULERS,
    )
