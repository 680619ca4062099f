"""Makes the bundle, on a host that has the compiler and needs no GPU."""
