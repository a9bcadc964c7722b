"""Sorts OpenVINO's operators into kinds, by their type names."""

CONVOLUTIONS = frozenset({"Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData"})
# The inputs that hold a recurrent layer's input weights and hidden weights.
RECURRENT_WEIGHTS = {"LSTMSequence": (4, 5), "GRUSequence": (3, 4), "RNNSequence": (3, 4)}
RECURRENT = frozenset(RECURRENT_WEIGHTS)
ATTENTION = "ScaledDotProductAttention"
# These do a graph's multiply-adds.
PRODUCTS = CONVOLUTIONS | RECURRENT | {"MatMul", ATTENTION}
# These only give a tensor another shape.
VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze"})

# The element types of compressed weights.
LOW_BIT_TYPES = frozenset({"i8", "u8", "i4", "u4"})
