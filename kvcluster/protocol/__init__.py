"""All that crosses a process boundary: calls, commands, records and their version."""
