"""Where bytes live: GPU and host memory, and how processes share them."""
