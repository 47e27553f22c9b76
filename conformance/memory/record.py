"""Records each workload's peaks under torch's own CUDA allocator: `python -m conformance.memory.record`."""

import json
import os
import sys
import traceback
from pathlib import Path

from conformance import null_driver

RECORDED = Path(__file__).with_name("recorded.json")


def main() -> int:
    if not null_driver.is_loaded():
        return null_driver.run_python(["-m", __spec__.name], measures_memory=True)
    from unittest import mock

    import torch

    # Some libraries start CUDA if they see it, and a forked child could then not use it.
    with mock.patch("torch.cuda.is_available", return_value=False):
        import torch._dynamo

        from conformance.memory.cases import CASES
    peaks = {name: in_a_child(_measure, case) for name, case in CASES.items()}
    rows = ",\n".join(f"    {json.dumps(name)}: {json.dumps(row)}" for name, row in peaks.items())
    RECORDED.write_text(f'{{\n  "torch": "{torch.__version__}",\n  "peaks": {{\n{rows}\n  }}\n}}\n')
    return int(None in peaks.values())


def in_a_child(work, *args):
    """`work(*args)` by way of JSON, in a process whose allocator is fresh. None if it fails."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, json.dumps(work(*args)).encode())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        answer = pipe.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        print(f"The child ended with status {status}.", file=sys.stderr)
    return json.loads(answer or "null")


def _measure(case):
    import torch

    from torchstray.devices.cards import CARDS
    from torchstray.selfcheck.memory_workloads import peaks_of

    card = CARDS[case.gpu_model]
    os.environ |= null_driver.environment(
        (card.major, card.minor),
        2**40,
        measures_memory=True,
        processors=card.multi_processor_count,
        threads_each=card.max_threads_per_multi_processor,
    )
    for name in ("item", "tolist", "__bool__"):
        setattr(torch.Tensor, name, _only_on_the_cpu(getattr(torch.Tensor, name)))
    return peaks_of(case.workload)


def _only_on_the_cpu(read):
    def checked(tensor):
        assert not tensor.is_cuda, "The null driver computes nothing, so a workload must not read its values."
        return read(tensor)

    return checked


if __name__ == "__main__":
    sys.exit(main())
