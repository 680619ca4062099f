"""The Open Inference Protocol (KServe v2) over gRPC and REST, in front of an engine."""
