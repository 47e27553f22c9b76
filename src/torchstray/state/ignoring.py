"""The mark that says a stray is deliberate."""

from torch import nn

# Pickles of marked modules store this name and a frozenset, and so open without torchstray.
MARK = "_torchstray_ignored"


def ignore(module: nn.Module, attribute: str) -> None:
    """Never report or move what `module` keeps in `attribute`, which need not be set yet.

    >>> model = nn.Linear(2, 2)
    >>> model.history = torch.zeros(100)
    >>> torchstray.ignore(model, "history")
    >>> torchstray.audit(model).findings
    ()
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"ignore() takes a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(attribute, str):
        raise TypeError(f"ignore() takes the attribute's name as a str, not {type(attribute).__name__}")
    if "." in attribute or "[" in attribute:
        raise ValueError(
            f"ignore() takes one name, not the path {attribute!r}: pass the module that holds it"
        )
    vars(module)[MARK] = ignored_names(module) | {attribute}


def ignored_names(module: nn.Module) -> frozenset[str]:
    names: frozenset[str] = vars(module).get(MARK, frozenset())
    return names
