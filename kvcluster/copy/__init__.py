"""Copies of pages: between an engine's tensors and a medium, and between two media."""
