"""The attackers that the built-in audits share."""
