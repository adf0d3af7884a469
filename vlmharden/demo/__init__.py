"""Synthetic inputs for `vlmharden demo`: phantom radiographs, their reports, and a small CLIP model."""

DEMO_PATIENTS = 2800
"""Holding out a fifth leaves about 1,350 test studies, enough for the gate's intervals to decide."""
