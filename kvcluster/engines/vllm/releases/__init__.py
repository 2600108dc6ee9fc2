"""All that differs between the vLLM releases that the connector supports."""
