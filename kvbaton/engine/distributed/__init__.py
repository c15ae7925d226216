"""Tensor parallelism: process groups, shards and collectives."""
