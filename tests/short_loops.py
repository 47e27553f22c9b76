"""The parts of a dry run that programs in tests can have on, in process."""

from contextlib import contextmanager

from torchstray.devices.hollow import hollow_tensors

# As a dry run would: some iterations, and then the last one.
SHORT_LOOPS = """
import sys
from torchstray.devices import machine
from torchstray.devices.events import Loop
from torchstray.report.finding import Location

def cut(total, after=5):
    loop = Loop(Location(__file__, sys._getframe(1).f_lineno), total)
    for index in [*range(after), total - 1]:
        loop.is_cut = index >= after
        yield index
        machine.running.report_iteration(loop)
    machine.running.report_loop_end(loop)

model = nn.Sequential(nn.Linear(4, 256), nn.Tanh()).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
x = ones(256, 4)  # The output takes 256 KiB.
"""


@contextmanager
def hollow():
    """For `RunOptions.extras`."""
    with hollow_tensors():
        yield ()
