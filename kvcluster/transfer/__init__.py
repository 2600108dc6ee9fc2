"""Pool memory, copy kernels and transports."""
