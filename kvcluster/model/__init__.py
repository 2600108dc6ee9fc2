"""What a model caches."""
