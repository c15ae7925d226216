"""Follows the branches of a kernel's disassembly."""

import re


def successors(lines: list[str]) -> list[list[int]]:
    """Returns, for each line, the numbers of the lines that can run next.

    `BRA.DIV` is left out: it is for a warp whose threads have parted, which Triton's never do.
    """
    labels = {match[1]: number for number, line in enumerate(lines) if (match := re.match(r"(\.L_x_\d+):", line))}
    next_lines = []
    for number, line in enumerate(lines):
        jump = re.search(r"\bBRA\b(?!\.DIV).*`\((\.L_x_\d+)\)", line)
        goes_on = number + 1 < len(lines) and not re.search(r"\*/\s+(BRA `|EXIT|RET)", line)
        next_lines.append([number + 1] * goes_on + ([labels[jump[1]]] if jump else []))
    return next_lines


def reached(start: int, edges: list[list[int]]) -> set[int]:
    """Returns the lines that can run at some time after line `start`."""
    found = set[int]()
    waiting = list(edges[start])
    while waiting:
        if (number := waiting.pop()) not in found:
            found.add(number)
            waiting += edges[number]
    return found
