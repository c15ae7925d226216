"""Finds operands of Hopper's `wgmma` that are overwritten while it is in flight.

A `wgmma` is asynchronous, and may take its left operand from four registers. Before CUDA 13.3, ptxas can reuse those
registers too early, which silently gives a wrong result:

    HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0    reads R4 to R7; `gsb0` closes a group
    HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR8], R24, gsb0    closes a second group
    WARPGROUP.DEPBAR.LE gsb0, 0x1                             waits for all groups but the newest
    MOV R4, R2                                                is safe
    MOV R8, R2                                                overwrites an operand in flight
"""

import re
from typing import NamedTuple

from gpu_checks.control_flow import successors

_NUM_OPERAND_REGISTERS = 4
_MAX_COUNTED_GROUPS = 8  # no wait leaves as many in flight, and a limit ends the search in a loop
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(\S+)\s*(.*?)\s*;")
# These read their first register, where other instructions write it.
_WRITES_NO_REGISTER = re.compile(r"ST|REDG?\b|BAR|BRA|LDGSTS|WARPSYNC|NANOSLEEP|U?[IFDH]SETP|R2P|U?PLOP")


class _Instruction(NamedTuple):
    opcode: str  # empty for a label or a directive
    operands: list[str]

    @property
    def is_wgmma(self) -> bool:
        return "GMMA" in self.opcode

    @property
    def closes_group(self) -> bool:
        return self.is_wgmma and "gsb0" in self.operands

    def waits_for(self, num_newer_groups: int) -> bool:
        """Says whether this waits for a group after which so many others have been closed."""
        return self.opcode.startswith("WARPGROUP.DEPBAR") and num_newer_groups >= int(self.operands[1], 16)

    def written_registers(self) -> range:
        not_predicates = [operand for operand in self.operands[:2] if not re.fullmatch(r"!?U?P\w+", operand)]
        if not not_predicates or _WRITES_NO_REGISTER.match(self.opcode):
            return range(0)
        return _registers(not_predicates[0], self._num_results())

    def _num_results(self) -> int:
        if tile := re.match(r"[HQI]GMMA\.64x(\d+)", self.opcode):
            return int(tile[1]) // 2
        if re.search(r"\.128|^LDSM.*\.4$|^[HQ]MMA.*\.F32", self.opcode):
            return 4
        return 2 if re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$", self.opcode) else 1


def _parse(line: str) -> _Instruction:
    match = _INSTRUCTION.match(line)
    return _Instruction(match[1], re.split(r",\s*", match[2])) if match else _Instruction("", [])


def _registers(operand: str, count: int) -> range:
    """Returns the numbers of `count` registers from this one on, or none if the operand is no register."""
    match = re.match(r"R(\d+)", operand)
    return range(int(match[1]), int(match[1]) + count) if match else range(0)


def overwrites_in_flight(lines: list[str]) -> list[str]:
    """Returns the lines that, on some path, write a register which an unfinished `wgmma` reads."""
    instructions = [_parse(line) for line in lines]
    edges = successors(lines)
    found = set[int]()
    for number, instruction in enumerate(instructions):
        if instruction.is_wgmma:
            found |= _overwrites_after(number, instructions, edges)
    return [lines[number].strip() for number in sorted(found)]


def _overwrites_after(start: int, instructions: list[_Instruction], edges: list[list[int]]) -> set[int]:
    """Follows every path from the `wgmma` on line `start`, as far as the wait that ends it."""
    wgmma = instructions[start]
    operand = set(_registers(wgmma.operands[1], _NUM_OPERAND_REGISTERS))
    if not operand:  # it is in shared memory
        return set()
    # A state is a line, and the number of groups closed since this one's. That is -1 while its own is open.
    waiting = [(number, 0 if wgmma.closes_group else -1) for number in edges[start]]
    seen = set[tuple[int, int]]()
    overwrites = set[int]()
    while waiting:
        state = waiting.pop()
        number, num_newer_groups = state
        instruction = instructions[number]
        if state in seen or instruction.waits_for(num_newer_groups):
            continue
        seen.add(state)
        if operand.intersection(instruction.written_registers()):
            overwrites.add(number)
        num_newer_groups = min(num_newer_groups + instruction.closes_group, _MAX_COUNTED_GROUPS)
        waiting += [(successor, num_newer_groups) for successor in edges[number]]
    return overwrites
