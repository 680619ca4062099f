"""Exports torch modules and .pt2 programs to ONNX. Its modules load torch: import them late."""
