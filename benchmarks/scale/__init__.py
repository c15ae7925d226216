"""`make bench-scale`: what a router carries, what switching roles buys, and what each rank of a worker weighs."""
