"""Reading checkpoints from the Hugging Face Hub and publishing releases to it. Nothing here imports torch."""
