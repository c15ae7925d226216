"""Gives the sizes that block-quantized weights are cut by. Imports no torch, so that a launcher can size them."""

ROUNDING_BLOCK = 32  # inputs of a row that share a scale in integer products
LEAST_SPAN = 16  # of the factors of a `BlockWeight`
INTEGER_PRODUCTS = "int8-1"  # names their arithmetic in fingerprints, and changes whenever their bits do
