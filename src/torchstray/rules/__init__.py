"""What each rule means: its name, page, wording and remedies. Nothing here imports torch."""

from enum import StrEnum
from typing import Self

from torchstray.rules.wording import CARRIES, CONSTANT


class Rule(StrEnum):
    """A kind of fault, with its page in `pages/`. A name may be followed by its `explanation`.

    >>> Rule("split-tie") is Rule.SPLIT_TIE
    True
    """

    explanation: str
    """The `detail` of a finding that gives none of its own."""

    def __new__(cls, name: str, explanation: str = "") -> Self:
        rule = str.__new__(cls, name)
        rule._value_, rule.explanation = name, explanation
        return rule

    def __repr__(self) -> str:
        return repr(self.value)

    UNREGISTERED_TENSOR = "unregistered-tensor", f"{CARRIES} {CONSTANT} It should be a buffer."
    UNREGISTERED_PARAMETER = (
        "unregistered-parameter",
        "This tensor needs gradients, so it is a leaf of the autograd graph and should be a Parameter. "
        "It is not in `parameters()` or `state_dict()`, and a move does not carry it.",
    )
    DEMOTED_PARAMETER = (
        "demoted-parameter",
        "Converting or scaling a Parameter gives an ordinary tensor. Its gradient flows on to the original, "
        "which is not in `parameters()` or `state_dict()`, so the value never changes.",
    )
    UNREGISTERED_MODULE = (
        "unregistered-module",
        "A layer is a child only as an attribute, or inside a ModuleList, ModuleDict or Sequential. "
        "This one is missed by a move, `parameters()`, `state_dict()` and `eval()`.",
    )
    UNREGISTERED_DISTRIBUTION = (
        "unregistered-distribution",
        f"{CARRIES} A distribution is none of them, and has no `.to()`.",
    )
    STALE_ALIAS = (
        "stale-alias",
        "A move gives the registered name new data, and this reference keeps the old.",
    )
    SPLIT_TIE = (
        "split-tie",
        "From then on they train separately. CUDA keeps a tie only between two names for one Parameter "
        "object. XLA and `meta` give each layer a new Parameter, and keep none.",
    )
    STALE_CACHE = (
        "stale-cache",
        "It is kept from an earlier call, and a move does not refresh it. "
        "It should be a buffer, which is declared empty and filled as before.",
    )
    STALE_DEVICE = "stale-device", "A move does not update it, so new tensors still land on the old device."
    STALE_DTYPE = (
        "stale-dtype",
        "A cast of the model converts only the parameters and buffers that it has at that moment.",
    )
    BYPASSED_TO = (
        "bypassed-to",
        "Its class moves it in an override of `to` or `cuda`, which this move does not call: "
        f"a parent calls only its children's `_apply`, and `cuda()` does not call `to()`. {CONSTANT}",
    )
    DEFAULT_DEVICE_TENSOR = (
        "default-device-tensor",
        "A new tensor goes to the default device unless it is told otherwise, wherever the model is.",
    )
    MODULE_IN_FORWARD = (
        "module-in-forward",
        "It is made afresh, too late for the move, the optimizer and `eval()` to reach it.",
    )
    DISCARDED_MOVE = (
        "discarded-move",
        "A module moves in place, but a tensor's `to` and `cuda` return a new tensor.",
    )
    STALE_OPTIMIZER = (
        "stale-optimizer",
        "An optimizer keeps the Parameter objects that it was given, and knows nothing of the model.",
    )
    UNTRAINED_PARAMETER = "untrained-parameter"
    META_LEFTOVER = (
        "meta-leftover",
        "It is a non-persistent buffer, so no checkpoint holds it, and loading one leaves it as it was.",
    )
    CUDA_AFTER_FORK = (
        "cuda-after-fork",
        "A forked process cannot use CUDA once its parent has.",
    )
    REPLICA_WRITE = (
        "replica-write",
        "With two or more GPUs, DataParallel runs `forward` on copies of the model, and throws them away. "
        "Only a change in place to a parameter or a buffer of the first copy reaches the model.",
    )
    MOVED_LEAF = (
        "moved-leaf",
        "A move is a step in the autograd graph, so the gradient goes to the tensor that was moved. "
        "On the CPU there is no move, and the two are one tensor.",
    )
    FROZEN_DEVICE = (
        "frozen-device",
        "`torch.jit.trace` records a device such as `x.device` as a constant, and no move changes that.",
    )
    DEVICE_MISMATCH = "device-mismatch"
    UNSUPPORTED_DTYPE = "unsupported-dtype", "The CPU has a kernel for this dtype, so a run there hides it."
    UNSUPPORTED_OPERATION = "unsupported-operation", "The CPU can do it, so do this one step there."
    UNSAFE_MIXED_PRECISION = "unsafe-mixed-precision"
    NON_CONTIGUOUS_TENSOR = "non-contiguous-tensor"
    NONDETERMINISTIC_OPERATION = (
        "nondeterministic-operation",
        "With `warn_only` it runs, and its results can differ in the last bits from run to run.",
    )
    BACKWARD_IN_EVAL_MODE = (
        "backward-in-eval-mode",
        "cuDNN keeps what the backward pass needs only in training mode. "
        "Usually `eval()` was called for validation, and `train()` was not called after it.",
    )
    REPEATED_TRANSFER = "repeated-transfer"
    OUT_OF_MEMORY = "out-of-memory"
    MEMORY_LEAK = "memory-leak", "A tensor stays on the GPU for as long as anything refers to it."
