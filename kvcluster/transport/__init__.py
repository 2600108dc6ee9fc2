"""How pages travel from one shard to another."""
