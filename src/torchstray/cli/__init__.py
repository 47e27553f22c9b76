"""The `torchstray` command. Each subcommand is one file, imported only when it is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import click

from torchstray import __version__

_COMMANDS = ("dry-run", "run", "audit", "check", "explain", "selfcheck")


@dataclass(frozen=True)
class Invocation:
    owns_process: bool


class _LazyGroup(click.Group):
    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Any:
        """A caller that gives the arguments itself, such as a test, needs its process afterwards."""
        options.setdefault("obj", Invocation(owns_process=args is None))
        return super().main(args, *rest, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(import_module(f"{__name__}.{name}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="torchstray")
def main() -> None:
    """Find, explain and fix what model.to(device) leaves behind, without a GPU."""
