"""The names by which the linter, the runtime and the repair recognise what PyTorch code does."""

UPLOADS = ("to", "cuda")
"""The methods that put a module or a tensor on a device."""
MOVES = (*UPLOADS, "cpu")
"""Those that change its device, and that a module may override."""
MODULE_CONVERSIONS = (*MOVES, "half", "float", "double", "bfloat16", "type", "to_empty")
"""Those that convert all of a module's registered state."""
TENSOR_UPLOADS = (*UPLOADS, "type_as", "type")
TENSOR_MOVES = (*TENSOR_UPLOADS, "cpu")

FORWARD_PASSES = frozenset(
    {"forward", "__call__", "training_step", "validation_step", "test_step", "predict_step"}
)
"""The methods through which a model is run."""


def is_stochastic_layer(class_name: str) -> bool:
    """Whether a layer of this class is random in training, and not after `eval()`."""
    return any(name in class_name for name in ("Dropout", "DropPath", "RReLU", "StochasticDepth"))
