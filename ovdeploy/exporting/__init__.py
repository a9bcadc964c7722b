"""torch to ONNX to IR, with parity checked on the saved result."""
