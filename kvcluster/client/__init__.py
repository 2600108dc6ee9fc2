"""The driver API."""
