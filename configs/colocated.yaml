# One worker that prefills for itself. On a few cores this is the fastest for one user: it has them all.
version: 1
prefill-workers: 0
