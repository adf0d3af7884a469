"""`python -m vlmharden`."""

from vlmharden.cli import main

main(prog_name="vlmharden")
