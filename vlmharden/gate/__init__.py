"""The limits that a release must meet, and the verdict."""
