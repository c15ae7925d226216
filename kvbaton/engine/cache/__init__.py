"""Implements the paged KV cache: the layout of a page, its key, its holders, and the memory."""
