import copy
import pickle

import pytest
import torch

# `pickle.dumps(torch.cuda.Stream(), 0)` in version 0.1.0.
OLD_STREAM = (
    b"ccopy_reg\n_reconstructor\n(ctorchstray.devices.cuda.streams\nStream\nc__builtin__\nobject\nNtR"
    b"(dVdevice\nctorch\ndevice\n(Vcuda\nI0\ntRsVstream_id\nI1\nsVpriority\nI0\nsV_entries\n(lsb."
)


def test_the_bindings_that_torchs_own_test_case_calls(gpu):
    side = torch.cuda.Stream()
    torch._C._cuda_setStream(stream_id=side.stream_id, device_index=0, device_type=side.device_type)
    torch._C._cuda_setDevice(torch._C._cuda_getDevice())
    assert torch.cuda.current_stream() == side
    assert torch._C._cuda_getCurrentStream(0) != torch._C._cuda_getDefaultStream(0)


def test_what_a_stream_says_of_itself(gpu):
    stream = torch.cuda.Stream(priority=-100)
    assert stream.priority == torch.cuda.Stream.priority_range()[1] < 0
    assert issubclass(type(stream), torch.Stream)
    assert repr(torch.cuda.default_stream()) == "<torch.cuda.Stream device=cuda:0 cuda_stream=0x0>"


def test_an_event_gets_its_handle_when_it_is_recorded(gpu):
    event = torch.cuda.Event()
    assert (event.cuda_event, repr(event)) == (0, "<torch.cuda.Event uninitialized>")
    event.record()
    assert event.cuda_event != 0


@pytest.mark.parametrize("name", ["Stream", "Event"])
@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_neither_can_be_pickled(gpu, name, duplicate):
    with pytest.raises(TypeError, match=f"cannot pickle '{name}' object"):
        duplicate({"side": getattr(torch.cuda, name)()})


def test_an_old_pickle_opens(gpu):
    stream = pickle.loads(OLD_STREAM)
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream().stream_id == 1
