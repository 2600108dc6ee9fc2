# A shard on every GPU of the nodes started with `ray start --labels pool=inference`.
# Give a password through KVCLUSTER_REDIS_URL, and leave redis_url out, to keep it out of the file.
version: 1
name: chat
model: Qwen/Qwen3-8B
redis_url: redis://redis.internal:6379/0
pool:
  size: 16GiB
  device: cuda
placement:
  node_labels:
    pool: inference
transfer:
  max_nccl_links: 4
