"""A prefill/decode disaggregated inference server whose answers do not depend on the path a request takes."""
