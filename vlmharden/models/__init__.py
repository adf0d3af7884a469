"""Towers that need no checkpoint: public encoders, and what all towers share."""
