"""Runs a trace through the store, eviction and routing code, with no cluster."""
