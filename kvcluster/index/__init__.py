"""Hints about which shard holds which block, and the registry of live shards."""
