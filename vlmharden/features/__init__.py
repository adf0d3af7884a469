"""Running the backbones once, and keeping what they give."""
