"""Post-training quantization: placing quantizers, fitting them to samples, and building the quantized graphs."""
