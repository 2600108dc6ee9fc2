"""Thin Ray shells over the library. Installed as kvcluster_actors."""
