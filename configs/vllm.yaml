# For vLLM. It names no model: each engine brings its own.
# Start each engine with --gpu-memory-utilization low enough to leave the pool its room.
version: 1
pool:
  size: 2GiB
  host_size: 16GiB
