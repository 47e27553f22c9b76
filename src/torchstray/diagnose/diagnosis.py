"""The observers and watches, assembled around one simulation."""

from torchstray.analysis.provenance import ProvenanceTracker
from torchstray.devices.events import Observer
from torchstray.diagnose.blame import Blame
from torchstray.diagnose.containment import contained
from torchstray.diagnose.dispatch import Dispatcher
from torchstray.diagnose.findings import FindingSet
from torchstray.diagnose.refusals import RefusalBlame
from torchstray.diagnose.watches.failures import FailureWatch
from torchstray.diagnose.watches.left_behind import LeftBehindWatch
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.diagnose.watches.moved_leaves import MovedLeafWatch
from torchstray.diagnose.watches.moves import MoveWatch
from torchstray.diagnose.watches.registrations import Registrations
from torchstray.diagnose.watches.replicas import ReplicaWatch
from torchstray.diagnose.watches.training import TrainingWatch
from torchstray.diagnose.watches.unfilled import UnfilledWatch
from torchstray.report.finding import Finding


class Diagnosis:
    """Explains each mismatch of the simulation that it observes."""

    def __init__(self) -> None:
        self.finding_set = FindingSet()
        self.live_objects = LiveObjects()
        self.provenance_tracker = ProvenanceTracker()
        self.moves = MoveWatch(self.provenance_tracker)
        self.blame = Blame(self.live_objects, self.moves, self.finding_set)
        self.dispatcher = Dispatcher(self.provenance_tracker, self.blame, self.live_objects, self.moves)
        self.refusal_blame = RefusalBlame(self.finding_set)
        self.dispatcher.add(self.refusal_blame)
        self.observers: list[Observer] = [self.dispatcher]
        self.installed = self.dispatcher.installed

    def findings(self) -> list[Finding]:
        """What is known now. Call it before the simulation ends, while tensors still have their devices."""
        with contained("taking a last look at the models"):
            self.moves.review()
        return list(FindingSet([*self.finding_set, *self.moves.findings()]))


class FullDiagnosis(Diagnosis):
    """Also watches for the faults that raise nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.training = TrainingWatch(self.live_objects, self.provenance_tracker)
        self.left_behind = LeftBehindWatch()
        self.dispatcher.add(self.left_behind, FailureWatch(self.live_objects, self.finding_set))
        self.dispatcher.add(MovedLeafWatch(self.finding_set), ReplicaWatch(self.finding_set))
        self.dispatcher.add(
            self.training, Registrations(self.provenance_tracker), UnfilledWatch(self.finding_set)
        )

    def findings(self) -> list[Finding]:
        with contained("taking a last look at the models"):
            self.training.review(self.live_objects.models())
            self.left_behind.review()
        return list(
            FindingSet([*super().findings(), *self.training.findings(), *self.left_behind.findings()])
        )
