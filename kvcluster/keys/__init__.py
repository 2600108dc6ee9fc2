"""Requests, their canonical bytes, and the hashers."""
