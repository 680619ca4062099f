"""The protocol's gRPC messages, and the stubs that `make stubs` generates from them."""
