"""The private parts of torch that a simulation replaces or calls, each with the reason it is needed."""

from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from typing import Any

import torch


class UnsupportedTorchError(RuntimeError):
    """This version of torch lacks something without which the simulation would be wrong."""

    def __init__(self, missing: str) -> None:
        super().__init__(
            f"torchstray cannot simulate a device on torch {torch.__version__}, which lacks {missing}."
        )


@dataclass(frozen=True)
class Internal:
    module: str
    path: str
    reason: str

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def owner(self) -> Any:
        return self._look_up()[0]

    @property
    def value(self) -> Any:
        return self._look_up()[1]

    def _look_up(self) -> tuple[Any, Any]:
        *owners, name = self.path.split(".")
        try:
            owner = reduce(getattr, owners, import_module(self.module))
            return owner, getattr(owner, name)
        except (ImportError, AttributeError) as error:
            raise UnsupportedTorchError(f"{self.module}.{self.path}") from error


RUN_BACKWARD = Internal(
    "torch.autograd",
    "_engine_run_backward",
    "`backward` and `grad` both end here, with their arguments parsed.",
)
FUNCTION_BACKWARD = Internal(
    "torch.autograd.function",
    "BackwardCFunction.apply",
    "The engine calls a custom Function's backward here.",
)
PUSH_SAVED_TENSOR_HOOKS = Internal(
    "torch._C._autograd",
    "_push_saved_tensors_default_hooks",
    "A pack hook runs inside an operation, where the mode is off.",
)
CHECKPOINT_CHECKS = Internal(
    "torch.utils.checkpoint",
    "_allowed_determinism_checks_to_fns",
    "Checkpointing compares the devices of saved tensors, some of which have no tag yet.",
)
FOREACH_DEVICES = Internal(
    "torch.optim.optimizer",
    "_get_foreach_kernels_supported_devices",
    "On a GPU, optimizers default to foreach kernels, whose last bits differ from those of a CPU run.",
)
WRITE_ARCHIVE = Internal("torch.serialization", "_save", "Each storage of a checkpoint is written here.")
READ_ARCHIVE = Internal("torch.serialization", "_load", "Each storage of a checkpoint is read here.")
GROUP_TENSORS = Internal(
    "torch._C", "_group_tensors_by_device_and_dtype", "It groups in C++, where every tensor is on the CPU."
)
MAKE_WRAPPER = Internal("torch", "Tensor._make_wrapper_subclass", "It takes a device, and no mode sees it.")
THREAD_BOOTSTRAP = Internal(
    "threading", "Thread._bootstrap_inner", "Modes are per thread, and a subclass may override `run`."
)
SHOW_WARNING = Internal(
    "warnings", "_showwarnmsg", "torch attributes a warning to the innermost Python frame, which is ours."
)
SET_DEFAULT_TENSOR_TYPE = Internal(
    "torch._C",
    "_set_default_tensor_type",
    "Given a GPU's tensor type, it would put new tensors on a real one.",
)
DEFAULT_DEVICE_TYPE = Internal(
    "torch._C", "_get_default_device", "A tensor prints its device only if that is not the default."
)
TENSOR_CLASSES = Internal("torch", "_tensor_classes", "The only list of `torch.FloatTensor` and the like.")
SCRIPT_METHOD_CALL = Internal("torch._C", "ScriptMethod.__call__", "No mode sees inside TorchScript.")
SCRIPT_FUNCTION_CALL = Internal("torch._C", "ScriptFunction.__call__", "No mode sees inside TorchScript.")
HAS_GLOBAL_HOOK = Internal(
    "torch.nn.modules.module",
    "_has_any_global_hook",
    "A compiled module warns of global hooks, and would warn of ours.",
)
HIGHER_ORDER_CALL = Internal(
    "torch._ops",
    "HigherOrderOperator.__call__",
    "It traces with fake tensors of the device it sees.",
)
UNSCALE_GRADIENTS = Internal(
    "torch.amp",
    "GradScaler._unscale_grads_",
    "Each way of unscaling gradients, or of checking them, ends here.",
)
CUDA_INITIALIZED = Internal(
    "torch.cuda", "_initialized", "Checkpointing saves the device's random state only if this is set."
)
CUDA_LAZY_INIT = Internal("torch.cuda", "_lazy_init", "torch's C++ calls this before it first uses a GPU.")
SCATTER_STREAMS = Internal(
    "torch.nn.parallel._functions", "_streams", "DataParallel would keep simulated streams for ever."
)
NESTED_TENSOR = Internal("torch._C._nested", "nested_tensor", "It takes a device, and no mode sees it.")
FLATTENS_RNN_WEIGHTS = Internal(
    "torch", "_use_cudnn_rnn_flatten_weight", "A recurrent layer would hand its weights to cuDNN."
)
JIT_IS_ENABLED = Internal(
    "torch.jit._state", "_enabled.enabled", "Without it, TorchScript's functions warn and compile nothing."
)
FAKE_FROM_REAL = Internal(
    "torch._subclasses.fake_tensor",
    "FakeTensorConverter.from_real_tensor",
    "C++ would take a fake tensor for a real GPU's, and its backward would abort the process.",
)
OPERATOR_CHECKS = "torch.testing._internal.optests.generate_tests"
"""The module whose table `ALL_TEST_UTILS` holds the checks of `torch.library.opcheck`."""
