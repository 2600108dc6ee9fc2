"""What a shard keeps on its disk, and whether that may be served. It does no I/O."""
