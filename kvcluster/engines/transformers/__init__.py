"""Cluster-wide prefix reuse for transformers' `generate`. The names in `__all__` are public.

cached = attach(cluster, model, name="a")
output = cached.generate(**inputs, max_new_tokens=32)
"""

from kvcluster.engines.transformers.adapter import CachedModel, Reuse, attach

__all__ = ["CachedModel", "Reuse", "attach"]
