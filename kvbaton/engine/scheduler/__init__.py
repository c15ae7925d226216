"""Decides what each step runs. Everything here works on integers, and imports no torch."""
