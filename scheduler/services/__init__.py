"""The gRPC services. They check a request, and leave the work to the layers below."""
