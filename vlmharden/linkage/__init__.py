"""The one ranking engine, and the exact figures that follow from its counts."""
