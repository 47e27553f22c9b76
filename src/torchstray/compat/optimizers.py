"""The parts of a step of torch's own optimizers. None runs a hook or any other code of the user's."""

from torch.optim import Optimizer

from torchstray.compat.internals import Internal

_CLASSES = ("Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_REASON = "Most of a small model's calls are made here, and they can be checked all at once."

GATHERS = tuple(Internal(f"torch.optim.{name.lower()}", f"{name}._init_group", _REASON) for name in _CLASSES)
"""Methods that list a group's parameters, gradients and state, and make any state that is missing."""

UPDATES = tuple(Internal(f"torch.optim.{name.lower()}", name.lower(), _REASON) for name in _CLASSES)
"""Functions that update those lists in place. AdamW uses Adam's."""

_NEWER_CHECK = "_accelerator_graph_capture_health_check"
CAPTURE_CHECK = Internal(
    "torch.optim",
    f"Optimizer.{_NEWER_CHECK if hasattr(Optimizer, _NEWER_CHECK) else '_cuda_graph_capture_health_check'}",
    "Each step asks whether a graph is being captured, and on a simulated device none ever is.",
)
