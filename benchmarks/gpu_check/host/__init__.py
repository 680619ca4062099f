"""What runs on the host that is checked. It has no compiler, no linker and no ONNX."""
