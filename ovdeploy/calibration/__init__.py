"""Post-training quantization: NNCF calibrates, and the search here decides what stays in INT8."""
