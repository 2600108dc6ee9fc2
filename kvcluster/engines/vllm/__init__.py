"""kvcluster as a vLLM KV connector."""
