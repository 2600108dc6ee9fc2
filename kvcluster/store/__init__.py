"""A shard's contents: pages by key, leases and eviction."""
