"""Hands a prompt's pages from the `sender` on a prefill worker to the `receiver` on decode."""
