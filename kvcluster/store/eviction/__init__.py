"""Which page goes next, and the policies that decide it."""
