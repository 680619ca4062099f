"""Reads an ONNX file: its inputs, and the external weights to upload with it."""
