"""In a prefill or a decode worker, `core` decides, and `process` carries the decisions out."""
