"""The device checks of CUDA's kernels, each with the text that it raises."""

from dataclasses import replace

import torch

from torchstray.compat.operators import SchemaArgument, convolves_with_mkldnn
from torchstray.devices.mixing.calls import Argument, Call, Refusal, Rule, Verdict, agree

_SAME_DEVICE = "Expected all tensors to be on the same device, but "
_FILL_OUT_ANYWHERE = ("bernoulli", "lu", "_lu_with_infos", "_lu_no_infos")


def generated(method: str, call: Call) -> Refusal | None:
    """The check that torch generates in front of a kernel. It exempts nothing, not even a 0-dim tensor."""
    outputs = [a for a in call.arguments if a.formal.keyword_only and a.formal.written]
    checked = (*outputs, *(a for a in call.arguments if not a.formal.keyword_only))
    odd = next((argument for argument in checked if argument.device != checked[0].device), None)
    if odd is None:
        return None
    return Refusal(
        f"{_SAME_DEVICE}got {odd.name} is on {odd.device}, different from other tensors on "
        f"{checked[0].device} (when checking argument in method wrapper_CUDA_{method})",
        checked,
    )


def passed_to(method: str, /, **names: str) -> Rule:
    """On a GPU the call goes to another kernel, with these arguments under these names."""

    def rule(call: Call) -> Refusal | None:
        arguments = (replace(a, formal=SchemaArgument(names[a.name])) for a in call.only(*names).arguments)
        return generated(method, call.having(arguments))

    return rule


def elementwise(call: Call) -> Refusal | None:
    """TensorIterator's check, where a 0-dim CPU tensor that is only read may stay."""
    return same_device(call.having(argument for argument in call.arguments if not argument.is_cpu_scalar))


def same_device(call: Call) -> Refusal | None:
    """TensorIterator's check, with no exemption."""
    if not call.is_mixed:
        return None
    ordered = call.having(sorted(call.arguments, key=lambda argument: not argument.formal.written))
    odd = next(argument for argument in ordered.arguments if argument.device != ordered.device)
    message = f"{_SAME_DEVICE}found at least two devices, {ordered.device} and {odd.device}!"
    return Refusal(message, call.arguments)


def elementwise_with_scalar(name: str, call: Call) -> Refusal | None:
    """Only the argument `name` may be a CPU scalar."""
    return same_device(call.having(a for a in call.arguments if not (a.name == name and a.is_cpu_scalar)))


def elementwise_like_self(call: Call) -> Refusal | None:
    """The result is made on the device of `self`, so that cannot be a CPU scalar."""
    return same_device(call.having(a for a in call.arguments if a.name == "self" or not a.is_cpu_scalar))


def where(call: Call) -> Refusal | None:
    """A 0-dim argument is moved to the first GPU among the arguments, even from another GPU."""
    return same_device(
        call.having(
            a for a in call.arguments if a.device == call.device or a.tensor.dim() or a.formal.written
        )
    )


def fused_step(call: Call) -> Refusal | None:
    """An optimizer step with its learning rate in a tensor, which may be on the CPU."""
    message = "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout"
    lists = call.having(argument for argument in call.arguments if argument.position is not None)
    rate = call.having(
        argument for argument in call.only("self", "lr").arguments if not argument.is_cpu_scalar
    )
    rate_message = "lr must be on the same GPU device as the params"
    return agree(message=message)(lists) or agree(message=rate_message)(rate)


def out_beside_inputs(call: Call) -> Refusal | None:
    """A function that copies its result into `out` checks first that this is no copy between devices."""
    inputs = call.having(argument for argument in call.without("out").arguments if not argument.is_cpu_scalar)
    odd = [out for out in call.only("out").arguments if out.device != inputs.device]
    if not odd or not inputs.arguments or inputs.is_mixed or call.name in _FILL_OUT_ANYWHERE:
        return None
    message = f"Expected out tensor to have device {inputs.device}, but got {odd[0].device} instead"
    return Refusal(message, (*inputs.arguments, *odd))


def indexing(call: Call) -> Refusal | None:
    indexed = call.get("self")
    if indexed is None:
        return None
    odd = [a for a in call.only("indices").arguments if not a.on_cpu and a.device != indexed.device]
    message = (
        f"indices should be either on cpu or on the same device as the indexed tensor ({indexed.device})"
    )
    return Refusal(message, (indexed, *odd)) if odd else None


def index_assignment(call: Call) -> Verdict:
    """Indices and 0-dim values are fetched from anywhere, even from a GPU for a tensor on the CPU."""
    target, values = call.get("self"), call.get("values")
    if target is None or values is None or values.tensor.dim() == 0:
        return None
    if not call.values.get("accumulate"):
        return None if _fills_by_mask(call, target, values) else same_device(call.without("indices"))
    if target.on_cpu:
        return same_device(call.without("indices"))
    return agree("self", "values", message="expected device {0} but got device {1} for value tensor")(call)


def _fills_by_mask(call: Call, target: Argument, values: Argument) -> bool:
    """Whether the assignment is turned into a `masked_fill_` with the value as a number."""
    indices = [(index.tensor.dtype, index.device) for index in call.only("indices").arguments]
    return values.on_cpu and values.tensor.numel() == 1 and indices == [(torch.bool, target.device)]


def masked_fill(call: Call) -> Verdict:
    target, value = call.get("self"), call.get("value")
    if target and value and target.on_cpu:
        return Refusal(
            "masked_fill_: Expected inputs to be on same device",
            call.without("value").arguments if value.on_cpu else call.arguments,
        )
    message = "expected self and mask to be on the same device, but got mask on {mask} and self on {self}"
    return agree("self", "mask", message=message)(call)


def convolution(call: Call) -> Verdict:
    source = call.get("input")
    for other in call.only("weight", "bias").arguments:
        if source and other.device.type != source.device.type:
            if source.on_cpu and not convolves_with_mkldnn(call.values):
                return generated("__slow_conv2d_forward", call)
            return convolution_types(call, source, other, _type_name(source), _type_name(other))
    kernel = "_cudnn_convolution_transpose" if call.values["transposed"] else "_cudnn_convolution"
    return passed_to(kernel, input="self", weight="weight")(call) or same_device(call)


def convolution_types(call: Call, source: Argument, other: Argument, *type_names: str) -> Refusal:
    message = f"Input type ({type_names[0]}) and {other.name} type ({type_names[1]}) should be the same"
    if source.on_cpu:
        message += f" or input should be a MKLDNN tensor and {other.name} is a dense tensor"
    return Refusal(message, call.arguments)


def _type_name(argument: Argument) -> str:
    name = argument.tensor.type()
    return name if argument.on_cpu else name.replace("torch.", "torch.cuda.", 1)


def batch_norm(call: Call) -> Verdict:
    """With a batch of images on a GPU, and a weight and a bias, it goes to cuDNN."""
    source = call.get("input")
    by_cudnn = (
        source and not source.on_cpu and source.tensor.dim() > 2 and call.get("weight") and call.get("bias")
    )
    return generated("_cudnn_batch_norm" if by_cudnn else "_native_batch_norm", call)
