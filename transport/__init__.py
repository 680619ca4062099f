"""How gRPC calls travel: addresses, channels, TLS, certificates and the transfer of blobs."""
