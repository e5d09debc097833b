"""Layers from other frameworks. Neither Keras nor ONNX is imported until a caller needs it."""
