"""The check of `make gpu-compile` for operands that are overwritten in flight, on planted faults."""

import pytest

from gpu_checks.wgmma import overwrites_in_flight

OPEN = "HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24"
FIRST = f"{OPEN}, gsb0"
SECOND = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR8], R24, gsb0"
FROM_SHARED = "HGMMA.64x64x16.F32.BF16 R24, gdesc[UR4], R24, gsb0"
WAIT, WAIT_BUT_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"


@pytest.mark.parametrize(
    ("code", "faults"),
    [
        ([FIRST, WAIT, "MOV R4, R2"], []),
        ([FIRST, "MOV R7, R2", "MOV R8, R2", "STS [R0], R4", WAIT], [1]),
        ([FIRST, "@!P0 LDS.128 R2, [R0]", "LDS.64 R2, [R0]", "SHFL.BFLY PT, R5, R2, 0x1, 0x1f", WAIT], [1, 3]),
        ([FIRST, SECOND, WAIT_BUT_ONE, "MOV R4, R2", "MOV R8, R2", WAIT], [4]),
        ([OPEN, SECOND, WAIT_BUT_ONE, "MOV R4, R2", WAIT], [3]),
        ([".L_x_1:", "MOV R4, R2", FIRST, WAIT_BUT_ONE, "@P0 BRA `(.L_x_1)", WAIT], [1]),
        ([".L_x_1:", "MOV R4, R2", FIRST, WAIT, "@P0 BRA `(.L_x_1)"], []),
        ([FIRST, "@P0 BRA `(.L_x_1)", WAIT, ".L_x_1:", "MOV R4, R2"], [4]),
        ([FROM_SHARED, "MOV R4, R2", WAIT], []),
    ],
)
def test_exactly_the_writes_before_the_wait_are_found(code, faults):
    lines = [text if text.endswith(":") else f"  /*{16 * i:04x}*/  {text} ;" for i, text in enumerate(code)]
    assert overwrites_in_flight(lines) == [lines[number].strip() for number in faults]
