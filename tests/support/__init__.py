"""What the tests share: tiny checkpoints, real deployments, injected faults and the simulator."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
