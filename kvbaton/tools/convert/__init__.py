"""Implements `kvbaton convert` and `kvbaton fit`, which turn a Llama model into a checkpoint that kvbaton serves."""
