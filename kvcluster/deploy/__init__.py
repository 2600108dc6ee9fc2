"""Starting and stopping deployments."""
