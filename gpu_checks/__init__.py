"""The GPU path's correctness checks: `make gpu-check` runs them on a card, and `make gpu-compile` without one."""
