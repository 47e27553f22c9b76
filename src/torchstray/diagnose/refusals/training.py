"""What the device refuses because of how the model is trained: its mode, determinism, second derivatives."""

import ast

from torchstray.analysis.scopes import node_at
from torchstray.analysis.stack import is_installed
from torchstray.compat.modules import CALL_CODE
from torchstray.diagnose.findings import format_location
from torchstray.diagnose.refusals.context import RefusalContext
from torchstray.diagnose.refusals.kernels import MATH_KERNEL
from torchstray.report.finding import Finding
from torchstray.rules import Rule
from torchstray.state.tags import location_at

_WITHOUT_CUDNN = "torch.backends.cudnn.flags(enabled=False)"
_REPEATABLE = {
    "adaptive_avg_pool": "`AvgPool` with a fixed kernel, or `mean` over the dimensions, is repeatable.",
    "adaptive_max_pool": "`MaxPool` with a fixed kernel, or `amax` over the dimensions, is repeatable.",
    "nll_loss2d": 'With `reduction="none"`, and `.mean()` after it, the loss is repeatable.',
    "upsample": 'The mode "nearest" is repeatable.',
    "reflection_pad": "Padding with zeros is repeatable.",
}


def blame_nondeterminism(context: RefusalContext) -> Finding:
    switches = context.calls_to({"use_deterministic_algorithms", "set_deterministic_debug_mode"})
    where = f"in place of {format_location(switches[0][0])}" if switches else "after that mode is switched on"
    others = (text for name, text in _REPEATABLE.items() if name in context.refused.operation)
    return context.finding(
        Rule.NONDETERMINISTIC_OPERATION,
        f"deterministic mode is on, and {context.subject} is not deterministic on {context.backend}",
        f"torch.use_deterministic_algorithms(True, warn_only=True)  # {where}",
        detail=f"{Rule.NONDETERMINISTIC_OPERATION.explanation} {next(others, '')}".rstrip(),
    )


def blame_eval_mode(context: RefusalContext) -> Finding:
    """The user's outermost call of a model, since `train()` does not belong inside `forward`."""
    at, model, is_in_model = None, "model", False
    for site in context.forward:
        is_in_model = is_in_model or site[0] is CALL_CODE
        if is_in_model and not is_installed(site[0].co_filename):
            call, is_in_model = node_at(*site), False
            at, model = location_at(site), ast.unparse(call.func) if isinstance(call, ast.Call) else "model"
    return context.finding(
        Rule.BACKWARD_IN_EVAL_MODE,
        f"a gradient goes through a recurrent layer that `{model}` ran in eval mode",
        f"{model}.train()  # before this line",
        at,
        detail=f"{Rule.BACKWARD_IN_EVAL_MODE.explanation} For gradients in eval mode, "
        f"make the call under `with {_WITHOUT_CUDNN}:`.",
    )


def blame_second_derivative(context: RefusalContext) -> Finding:
    is_attention = "attention" in context.refused.operation
    return context.finding(
        Rule.UNSUPPORTED_OPERATION,
        f"{context.backend}'s kernel for `{context.refused.operation}` has no second derivative",
        context.inside(f"torch.nn.attention.sdpa_kernel({MATH_KERNEL})" if is_attention else _WITHOUT_CUDNN),
        detail="A gradient penalty, MAML and a Hessian need one. A slower kernel has it.",
    )
