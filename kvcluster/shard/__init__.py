"""One shard at work: its store, index entries and transfers joined."""
