"""The threads that open, write and read a shard's disk."""
