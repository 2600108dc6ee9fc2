"""A deployment's settings, and the files that hold them."""
