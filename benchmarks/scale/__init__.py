"""`make bench-scale`: measures what a router carries, and what switching roles buys."""
