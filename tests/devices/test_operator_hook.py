import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchstray.devices import machine as machines
from torchstray.devices.operator_hook import OperatorHook, Stage
from torchstray.devices.simulation import Simulation

aten = torch.ops.aten


class Recorder(OperatorHook):
    def __init__(self, **settings):
        vars(self).update(settings)
        self.calls = []
        self.whole = []

    def run(self, call, proceed):
        self.calls.append((call.operator, str(call.device), call.in_backward))
        return proceed(call)

    def run_composite(self, call, proceed):
        self.whole.append((call.operator, call.inputs[0].dtype))
        return proceed(call)


@pytest.fixture
def hooks():
    with Simulation(gpus=2):
        yield machines.running.hooks


def test_a_hook_sees_forward_backward_and_the_optimizer_with_their_devices(hooks):
    hooks.add(recorder := Recorder())
    model = nn.Linear(2, 2).to("cuda:1")
    model(torch.ones(3, 2, device="cuda:1")).relu().sum().backward()
    torch.optim.Adam(model.parameters()).step()
    assert {
        (aten.addmm.default, "cuda:1", False),
        (aten.threshold_backward.default, "cuda:1", True),
        (aten.mm.default, "cuda:1", True),
        (aten.addcdiv_.default, "cuda:1", False),
    } <= set(recorder.calls)


def test_a_call_that_no_hook_wants_runs_without_a_dispatch_mode(hooks):
    hooks.add(recorder := Recorder(wants=lambda func, args, kwargs: func is torch.sin))
    torch.ones(2).sin()
    torch.sin(torch.ones(2, device="cuda").cos())
    assert recorder.calls == [(aten.sin.default, "cuda:0", False)]


def test_hooks_run_by_stage_and_can_refuse_or_replace(hooks):
    class Replace(OperatorHook):
        stage = Stage.REPLACE

        def run(self, call, proceed):
            return proceed(
                replace(call, operator=aten.neg.default) if call.operator is aten.sin.default else call
            )

    class Refuse(OperatorHook):
        stage = Stage.CHECK

        def run(self, call, proceed):
            if call.operator is aten.neg.default:
                raise RuntimeError("no kernel")
            return proceed(call)

    hooks.add(Replace())
    hooks.add(Refuse())
    ones = torch.ones(1, device="cuda")
    assert ones.sin().item() == -1
    with pytest.raises(RuntimeError, match="no kernel"):
        ones.neg()


def test_a_composite_is_seen_whole_and_after_autocast(hooks):
    hooks.add(recorder := Recorder(composites=frozenset({"scaled_dot_product_attention"})))
    query = torch.ones(1, 1, 2, 8, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        F.scaled_dot_product_attention(query, query, query)
    assert recorder.whole == [(aten.scaled_dot_product_attention.default, torch.bfloat16)]


def test_a_hook_that_is_always_on_sees_the_cpu_and_new_threads(hooks):
    hooks.add(recorder := Recorder(is_always_on=True))
    with hooks.watching_thread():
        torch.ones(1).sin()
        thread = threading.Thread(target=lambda: torch.ones(1).cos())
        thread.start()
        thread.join()
    assert {(aten.sin.default, "cpu", False), (aten.cos.default, "cpu", False)} <= set(recorder.calls)
