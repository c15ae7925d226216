"""A worker, prefill or decode: `core` decides, and `process` carries the decisions out."""
