"""Holds the simulated GPU against the CPU, on every operation and module that torch has sample inputs for.

Each sample runs on the CPU, and then on the simulated device. Outputs and gradients must say that they are
on cuda:0, and must be equal bit for bit. A sample that fails on the CPU is left out. A few of torch's
functions take another route when their operators are observed, and the CPU's result on that route counts too.
"""

import argparse
import copy
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchstray.devices.events import Mismatch, Observer
from torchstray.devices.simulation import Simulation

GPU = torch.device("cuda:0")
DTYPES = (torch.float32, torch.complex64, torch.int64, torch.bool, torch.float64)
# These take the tensor after their first on the CPU only.
HOST_ARGUMENTS = {"tensor_split"}

MixTrial = Callable[[str], list[Any]]
"""Runs one sample on the named device, and gives its outputs and gradients."""


@dataclass(frozen=True)
class Subject:
    kind: str
    name: str
    trials: Callable[[], Iterator[MixTrial]]

    @property
    def has_values(self) -> bool:
        return "empty" not in self.name and self.name not in ("resize_", "resize_as_")


class RefusalsPass(Observer):
    """A mix of devices is a fault here. What CUDA refuses on one device must still give the CPU's result."""

    def on_mismatch(self, mismatch: Mismatch) -> None:
        raise mismatch.error


class Observing(TorchDispatchMode):
    """Changes no operator."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def moved(value: Any, device: str) -> Any:
    """A copy of `value` on `device`. A move within the CPU copies too, so that both have the same strides."""
    match value:
        case Tensor():
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        case PackedSequence():
            return value._replace(data=moved(value.data, device)).to(device)
        case "cpu" | torch.device(type="cpu"):
            return device
        case torch.Size():
            return value
        case list() | tuple():
            return type(value)(moved(item, device) for item in value)
        case dict():
            return {key: moved(item, device) for key, item in value.items()}
    return value


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def with_gradients(output: Any, inputs: Any) -> list[Any]:
    packed = tree_leaves(output, is_leaf=lambda node: isinstance(node, PackedSequence))
    outputs = [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in packed]
    roots = [tensor for tensor in tensors(outputs) if tensor.requires_grad]
    leaves = [tensor for tensor in tensors(inputs) if tensor.requires_grad]
    if not (roots and leaves):
        return outputs
    seeds = [torch.ones_like(root) if root.layout is torch.strided else root.detach() for root in roots]
    torch.autograd.backward(roots, seeds)
    return [*outputs, *(leaf.grad for leaf in leaves)]


def try_operation(op: Any, variant: str, sample: Any, device: str) -> list[Any]:
    first, kwargs = moved(sample.input, device), moved(sample.kwargs, device)
    args = moved(sample.args, "cpu" if op.name in HOST_ARGUMENTS else device)
    if op.is_factory_function or not (tensors((first, args, kwargs)) or op.name == "broadcast_shapes"):
        kwargs["device"] = device
    if op.name == "linalg.lstsq":
        # The CPU's default driver reads uninitialised memory, and so differs from itself between runs.
        kwargs["driver"] = "gelsd"
    if variant == "function":
        return with_gradients(op(first, *args, **kwargs), (first, args, kwargs))
    with torch.no_grad():
        if variant == "in place":
            return [op.inplace_variant(first, *args, **kwargs)]
        result = op(first, *args, **kwargs)
        out = torch.zeros_like(result) if isinstance(result, Tensor) else tuple(map(torch.zeros_like, result))
        op(first, *args, **kwargs, out=out)
        return tensors(out)


def operation_trials(op: Any, limit: int | None) -> Iterator[MixTrial]:
    supported = op.supported_dtypes("cpu")
    dtype = next((dtype for dtype in (*DTYPES, *supported) if dtype in supported), None)
    if dtype is None:
        return
    requires_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    variants = ["function", *["in place"] * bool(op.inplace_variant), *["out"] * op.supports_out]
    for sample in islice(op.sample_inputs("cpu", dtype, requires_grad=requires_grad), limit):
        for variant in variants:
            yield partial(try_operation, op, variant, sample)


def try_module(info: Any, sample: Any, training: bool, device: str) -> list[Any]:
    built = sample.constructor_input
    module = info.module_cls(*copy.deepcopy(built.args), **copy.deepcopy(built.kwargs))
    module.to(device, torch.float32).train(training)
    args, kwargs = moved(sample.forward_input.args, device), moved(sample.forward_input.kwargs, device)
    results = with_gradients(module(*args, **kwargs), (args, kwargs, list(module.parameters())))
    return [*results, *module.buffers()]


def module_trials(info: Any, limit: int | None) -> Iterator[MixTrial]:
    for training in (True, False):
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
        )
        for sample in islice(samples, limit):
            if sample.forward_input is not None:
                yield partial(try_module, info, sample, training)


def subjects(limit: int | None) -> Iterator[Subject]:
    for op in op_db:
        yield Subject("operations", op.full_name, partial(operation_trials, op, limit))
    for info in module_db:
        yield Subject("modules", info.name, partial(module_trials, info, limit))


def bits(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return repr(value)
    dense = value.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).reshape(-1)
    return value.shape, value.dtype, value.layout, flat.view(torch.uint8).numpy().tobytes()


def seeded(trial: MixTrial, device: str) -> list[Any]:
    torch.default_generator.manual_seed(0)
    return trial(device)


def bits_on_gpu(trial: MixTrial) -> list[Any] | str:
    """The results, or what went wrong."""
    try:
        results = seeded(trial, "cuda")
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if elsewhere := [tensor.device for tensor in tensors(results) if tensor.device != GPU]:
        return f"a result is on {elsewhere[0]}"
    return list(map(bits, results))


def bits_when_observed(trial: MixTrial) -> list[Any]:
    with Observing():
        results = seeded(trial, "cpu")
    return list(map(bits, results))


def check(subject: Subject, tally: Counter[str]) -> None:
    baselines = []
    torch.default_generator.manual_seed(0)
    # All are made first, because some generators change a sample that they have already given.
    for trial in list(subject.trials()):
        try:
            baselines.append((trial, seeded(trial, "cpu")))
        except Exception:
            tally["samples that fail on the CPU"] += 1
    if not baselines:
        tally[f"{subject.kind} that do not run on the CPU"] += 1
        return
    with Simulation("cuda", observers=[RefusalsPass()], continue_on_mismatch=True):
        outcomes = [bits_on_gpu(trial) for trial, _ in baselines]
    faults = []
    for (trial, expected), outcome in zip(baselines, outcomes, strict=True):
        if isinstance(outcome, str):
            faults.append(outcome)
        elif subject.has_values and outcome != list(map(bits, expected)):
            if outcome == bits_when_observed(trial):
                tally["samples that equal the CPU's when its operators are observed"] += 1
            else:
                faults.append("a result differs from the CPU's")
    tally["samples"] += len(baselines)
    tally[f"{subject.kind} that {'FAIL' if faults else 'pass'}"] += 1
    if faults:
        print(f"{subject.name}: {len(faults)} of {len(baselines)} samples: {faults[0]}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operations and modules")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth of them")
    parser.add_argument("--samples", type=int, metavar="N", help="at most N samples of each")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tally: Counter[str] = Counter()
    for subject in islice(subjects(options.samples), 0, None, options.every):
        if not options.names or subject.name in options.names:
            check(subject, tally)
    print(f"torch {torch.__version__}")
    for what, count in sorted(tally.items()):
        print(f"{count:7} {what}")
    return 0 if tally["samples"] and not any("FAIL" in what for what in tally) else 1


if __name__ == "__main__":
    sys.exit(main())
