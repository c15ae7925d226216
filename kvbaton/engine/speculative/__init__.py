"""Speculative decoding: the drafters, and how deep they draft."""
