"""The stages that `pipeline` strings together."""
