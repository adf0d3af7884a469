"""Built-in mitigations."""
