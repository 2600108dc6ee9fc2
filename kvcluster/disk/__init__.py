"""A shard's files: their format, and reading and writing them."""
