"""Cuts an ONNX graph into regions that we compile and nodes that stay, and writes model.onnx."""
