"""Moves pages from one worker's `sender` to another's `receiver`, in a hand-off or in a fetch."""
