"""The cost model: where a request should run, and whether to pull or recompute."""
