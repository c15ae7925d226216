"""The router places each sequence on workers, and moves the sequence when a worker is lost."""
