"""Lists the types of a GGUF file's tensors: those that can be served, and the names of the others."""

from typing import NamedTuple


class GgmlType(NamedTuple):
    """A row of a tensor is a whole number of blocks. An unquantized type's block is one number."""

    name: str
    block_size: int  # the weights in a block
    block_bytes: int
    bits: int = 0  # of a weight's code, or 0 if the type is not quantized
    factor_bytes: int = 0  # what a block's scales and offsets take in memory, where each has whole bytes

    def bytes_of(self, num_weights: int) -> int:
        return num_weights // self.block_size * self.block_bytes


# By their ids in a file. The unquantized types have the names that safetensors gives them.
GGML_TYPES = {
    0: GgmlType("F32", 1, 4),
    1: GgmlType("F16", 1, 2),
    26: GgmlType("I32", 1, 4),
    30: GgmlType("BF16", 1, 2),
    2: GgmlType("Q4_0", 32, 18, bits=4, factor_bytes=2),
    3: GgmlType("Q4_1", 32, 20, bits=4, factor_bytes=4),
    6: GgmlType("Q5_0", 32, 22, bits=5, factor_bytes=2),
    7: GgmlType("Q5_1", 32, 24, bits=5, factor_bytes=4),
    8: GgmlType("Q8_0", 32, 34, bits=8, factor_bytes=2),
    10: GgmlType("Q2_K", 256, 84, bits=2, factor_bytes=36),
    11: GgmlType("Q3_K", 256, 110, bits=3, factor_bytes=18),
    12: GgmlType("Q4_K", 256, 144, bits=4, factor_bytes=20),
    13: GgmlType("Q5_K", 256, 176, bits=5, factor_bytes=20),
    14: GgmlType("Q6_K", 256, 210, bits=6, factor_bytes=18),
    20: GgmlType("IQ4_NL", 32, 18, bits=4, factor_bytes=2),
    23: GgmlType("IQ4_XS", 256, 136, bits=4, factor_bytes=10),
    39: GgmlType("MXFP4", 32, 17, bits=4, factor_bytes=1),
    40: GgmlType("NVFP4", 64, 36, bits=4, factor_bytes=4),
}
QUANTIZED_TYPES = [ggml_type for ggml_type in GGML_TYPES.values() if ggml_type.bits]

# Each line has the names of consecutive ids, from the given one. Those from 133 on are ik_llama.cpp's.
_OTHER_NAMES = {
    9: "Q8_1",
    15: "Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S",
    21: "IQ3_S IQ2_S",
    24: "I8 I16",
    27: "I64 F64 IQ1_M",
    31: "Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0",
    41: "Q1_0 Q2_0 F8_E4M3",
    133: "Q6_0 IQ1_BN IQ2_BN Q8_K64 IQ2_K IQ3_K IQ4_K IQ5_K IQ6_K",
    144: "IQ4_KS IQ2_KS IQ4_KSS",
    151: "Q8_KV IQ5_KS IQ2_KT IQ3_KT IQ4_KT IQ3_KS IQ2_KL IQ1_KT",
    202: "Q4_0_R8",
    206: "Q5_0_R4",
    208: "Q8_0_R8",
    210: "Q2_K_R4 Q3_K_R4 Q4_K_R4 Q5_K_R4 Q6_K_R4",
    216: "IQ2_XXS_R4 IQ2_XS_R4 IQ3_XXS_R4 IQ1_S_R4 IQ4_NL_R4 IQ3_S_R4 IQ2_S_R4 IQ4_XS_R8",
    229: "IQ1_M_R4 BF16_R16",
    233: "Q6_0_R4",
    335: "IQ2_BN_R4",
    337: "IQ2_K_R4 IQ3_K_R4 IQ4_K_R4 IQ5_K_R4",
    344: "IQ4_KS_R4",
    352: "IQ5_KS_R4 MXFP4_R8",
    397: "Q8_K_R16 Q8_KV_R8 Q8_K_R8",
}


def unsupported_type_name(type_id: int) -> str:
    for first_id, line in _OTHER_NAMES.items():
        names = line.split()
        if first_id <= type_id < first_id + len(names):
            return names[type_id - first_id]
    return f"type {type_id}"
