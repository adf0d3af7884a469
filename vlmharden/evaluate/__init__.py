"""Attackers: the worlds that they run in, what they know, and their toolkit."""
