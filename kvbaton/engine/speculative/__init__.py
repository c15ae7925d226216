"""Implements speculative decoding: drafters, the verifier, and the draft state that pages hold."""
