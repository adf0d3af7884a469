"""Checkpoints as two frozen backbones and two small heads, and their files."""
