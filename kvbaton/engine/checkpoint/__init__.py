"""Finds a checkpoint's files, checks them, and loads their tensors."""
