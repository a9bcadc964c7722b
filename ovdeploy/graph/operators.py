"""Sorts OpenVINO's operators into kinds, by their type names. Code with a special need adds to these sets."""

CONVOLUTIONS = frozenset({"Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData"})
# The inputs that hold a recurrent layer's input weights and hidden weights.
RECURRENT_WEIGHTS = {"LSTMSequence": (4, 5), "GRUSequence": (3, 4), "RNNSequence": (3, 4)}
RECURRENT = frozenset(RECURRENT_WEIGHTS)
ATTENTION = "ScaledDotProductAttention"
# These do a graph's multiply-adds.
PRODUCTS = CONVOLUTIONS | RECURRENT | {"MatMul", ATTENTION}
NORMALISATIONS = frozenset({"BatchNormInference", "GroupNormalization", "MVN"})

# These only give a tensor another shape.
VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze"})
# These give all of a tensor's values, in another shape or order of axes.
LAYOUT_CHANGES = VIEWS | {"Transpose"}
# These cut a tensor along an axis.
SLICES = frozenset({"Slice", "StridedSlice"})
SPLITS = frozenset({"Split", "VariadicSplit"})
# These make one tensor from the values of one other, by their positions.
INDEXING = LAYOUT_CHANGES | SLICES | {"Gather", "Pad", "Roll"}
# These select or rearrange values and compute no new ones, so integers pass through them as integers.
REARRANGING = (
    INDEXING | SPLITS | {"Broadcast", "Concat", "DepthToSpace", "MaxPool", "ShuffleChannels", "SpaceToDepth", "Tile"}
)

ACTIVATIONS = frozenset(
    {"Clamp", "Elu", "Gelu", "HSigmoid", "HSwish", "Mish", "PRelu", "Relu", "Sigmoid", "Swish", "Tanh"}
)
# These activations reach far above zero and only a little below it. Erf is part of a GELU that is spelled out.
SKEWED_ACTIVATIONS = frozenset({"Elu", "Erf", "Gelu", "HSwish", "Mish", "PRelu", "Selu", "Swish"})
ARITHMETIC = frozenset({"Abs", "Add", "Divide", "Multiply", "Sqrt", "Subtract"})
# These compute each value from the values at the same position.
ELEMENT_WISE = ACTIVATIONS | ARITHMETIC | {"Convert", "Erf", "Exp", "FakeQuantize", "Maximum", "Minimum", "Power"}

# The element types of compressed weights.
LOW_BIT_TYPES = frozenset({"i8", "u8", "i4", "u4"})
