"""The TCP transport, which joins any two media."""
