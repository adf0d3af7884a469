"""Mitigations, and the parts of a true epsilon: secret randomness, clipping and accounting."""
