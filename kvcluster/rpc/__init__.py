"""Typed calls between processes on one machine."""
