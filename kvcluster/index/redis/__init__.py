"""The index in a lone Redis, under Sentinel, or in a Redis Cluster."""
