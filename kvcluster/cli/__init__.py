"""The kvcluster command."""
