"""What the cache counts."""
