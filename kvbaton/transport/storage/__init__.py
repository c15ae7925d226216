"""Keeps pages outside the pool: in host memory, and in a store that workers share."""
