"""Every workload of the oracle, with the card that it runs on."""

from dataclasses import dataclass

from conformance.memory.kept_aside import KEPT_ASIDE
from conformance.memory.workloads import TUNED_ON
from torchstray.selfcheck.memory_workloads import Workload


@dataclass(frozen=True)
class Case:
    workload: Workload
    gpu_model: str
    is_kept_aside: bool


CASES = {
    name: Case(workload, card, rows is KEPT_ASIDE)
    for rows in (TUNED_ON, KEPT_ASIDE)
    for name, workload, card in rows
}
