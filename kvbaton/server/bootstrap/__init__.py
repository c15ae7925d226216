"""The other processes find each other through the bootstrap service."""
