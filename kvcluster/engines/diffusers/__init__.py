"""A step cache for diffusers."""
