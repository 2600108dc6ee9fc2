"""Sub-pool specs, the one buffer and its views, and the allocator."""
