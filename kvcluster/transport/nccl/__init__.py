"""The NCCL transport, between GPU shards on different nodes."""
