"""Converts a torch model to ONNX and then to OpenVINO IR, and checks that the saved result gives the same outputs."""
