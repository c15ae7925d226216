"""Runs one model on several ranks, with tensor, expert and pipeline parallelism."""
