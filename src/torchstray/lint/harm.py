"""How sure it is that a value left behind breaks something.

An error needs proof at both ends: a tensor that is known to be on the CPU, and a call that refuses it because
another tensor is known to be on the model's device. With one end only likely, it is a warning. A *guess* is
a warning about callers that cannot be seen, which `project_facts` drops where the project shows its callers.
"""

import re
from dataclasses import dataclass, replace

from torchstray.lint.flow.contents import leaves
from torchstray.lint.flow.trace import Site, Trace, Use, UseKind
from torchstray.lint.flow.values import Data, Evidence
from torchstray.lint.strays import StaticStray, later_stores
from torchstray.report.finding import Severity
from torchstray.rules.names import FORWARD_PASSES, MOVES

# Where the source does not show a tensor's rank, a name like these is taken to mean that it is 0-dim.
_SCALAR_NAME = re.compile(
    r"(?:^|_)(?:thresh(?:old)?|temp(?:erature)?|eps(?:ilon)?|scale|alpha|beta|gamma|margin|tau|rate|factor|lambda"
    r"|lam|coeff?|p|prob|min|max|val(?:ue)?|size|pad(?:ding)?|stride|step|ratio|decay|momentum|gain|params"
    r"|n|num)(?:_|$)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Harm:
    severity: Severity
    site: Site | None = None
    """Where it is done."""
    is_guess: bool = False
    uses: tuple[Site, ...] = ()
    """Every place where it may be done, if they are all known."""

    @property
    def rank(self) -> tuple[int, bool]:
        return self.severity.rank, not self.is_guess

    def at_most(self, limit: "Harm") -> "Harm":
        return self if self.rank <= limit.rank else replace(limit, site=self.site, uses=self.uses)

    def at(self, site: Site | None) -> "Harm":
        return replace(self, site=site, uses=())


PROVED = Harm(Severity.ERROR)
LIKELY = Harm(Severity.WARNING)
GUESSED = Harm(Severity.WARNING, is_guess=True)
HARMLESS = Harm(Severity.NOTE)


def harm_of(uses: list[Use]) -> Harm:
    """The worst that these uses of a CPU tensor do, at the first that does it."""
    worst = max(uses, key=lambda use: harm_of_use(use).rank, default=None)
    if worst is None or (harm := harm_of_use(worst)) is HARMLESS:
        return HARMLESS
    least = harm.at_most(LIKELY).rank
    sites = dict.fromkeys(use.site for use in uses if harm_of_use(use).rank >= least)
    return replace(harm, site=worst.site, uses=tuple(sites))


def harm_of_use(use: Use) -> Harm:
    value, partner = use.value, use.partner
    if use.kind is UseKind.STORED:
        return LIKELY
    if use.kind in (UseKind.COMBINED, UseKind.PASSED) or (
        use.kind is UseKind.RETURNED and use.entry in FORWARD_PASSES
    ):
        return GUESSED
    if value is None or partner is None:
        return HARMLESS
    if use.kind is UseKind.INDEXED and not partner.tensor:
        return GUESSED if partner.first_input else HARMLESS  # Most indices are numbers.
    if use.kind not in (UseKind.MIXED, UseKind.INDEXED, UseKind.SHARED):
        return HARMLESS
    is_tensor = partner.tensor or partner.first_input
    if is_tensor and partner.evidence is Evidence.PROOF and value.dims is not None and not value.conditional:
        return PROVED
    return LIKELY if is_tensor and partner.evidence > Evidence.GUESS else GUESSED


def harm_of_stray(stray: StaticStray, trace: Trace) -> Harm:
    """What leaving a stored tensor behind does."""
    if stray.is_carried or stray.slot.did(UseKind.DROPPED) or _is_scalar_placeholder(stray):
        return HARMLESS
    uses = _uses_as_tensor(stray)
    harm = harm_of(uses)
    is_always_with_others = all(use.value and len(use.value.sources) > 1 for use in uses)
    if is_always_with_others and all(data.dims is None for data in stray.tensors):
        harm = harm.at_most(LIKELY)  # It may be 0-dim, and the dimensions those of another stray.
    is_moved_at_use = any(use.entry not in MOVES for use in stray.slot.did(UseKind.MOVED))
    if is_moved_at_use and harm.severity is not Severity.ERROR:
        harm = harm.at_most(GUESSED)  # The code knows where it is.
    if _is_refilled(stray):
        harm = harm.at_most(GUESSED)
    moves_again = stray.instance is not None and stray.instance.cls in trace.moved_to_cpu
    limits = (_limit_by_origin(data, moves_again) for data in stray.tensors)
    return harm.at_most(max(limits, key=lambda limit: limit.rank, default=HARMLESS))


def _limit_by_origin(data: Data, moves_again: bool) -> Harm:
    """The most that can be said of a tensor, from what is known of where it was made."""
    if data.explicit_device:
        return LIKELY if moves_again else GUESSED if data.made_on_cpu else HARMLESS
    if not data.made_on_cpu:
        return GUESSED
    return LIKELY if data.mixed else PROVED


def _uses_as_tensor(stray: StaticStray) -> list[Use]:
    """The uses in which the stored value is a tensor with dimensions."""
    slot, store = stray.slot, stray.store
    # A tensor that is assigned late was not there yet when the methods were run.
    late = stray.instance and store.entry != "__init__" and any(data.dims for data in stray.tensors)
    uses = [use for use in slot.uses if use.value and use.value.dims != 0 and (late or use.value.tensor)]
    others = [each for each in slot.stores if each is not store]
    if others and all(each.role and each.excludes(store) for each in others):
        # It only takes the place of what the other arm of a condition registers.
        uses = [use for use in uses if not store.rules_out(use)]
    if slot.did(UseKind.FILLED_FROM_DEVICE):
        # A table that is kept on the CPU on purpose, so its callers keep its indices there.
        uses = [use for use in uses if use.kind is not UseKind.INDEXED]
    if _SCALAR_NAME.search(slot.name):
        uses = [use for use in uses if use.value and use.value.dims]
    return uses


def _is_scalar_placeholder(stray: StaticStray) -> bool:
    first = next(leaves(stray.store.value), None)
    is_replaced = any(store.entry != stray.store.entry for store in stray.slot.stores)
    return getattr(first, "dims", None) == 0 and is_replaced


def _is_refilled(stray: StaticStray) -> bool:
    """Whether a call may replace it with a tensor on the device before it is used."""
    return any(
        (store.branch or store.entry not in FORWARD_PASSES)
        and any(type(leaf) is Data and leaf.on_model_device for leaf in leaves(store.value))
        for store in later_stores(stray.slot)
        if store.entry not in MOVES
    )
