"""`scheduler`, `agent`, `restore-clocks`, `doctor`, `store` and `certs`: running a host."""
