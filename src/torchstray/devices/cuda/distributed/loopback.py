"""All ranks of a simulation are on this machine, so nothing listens to the network or reaches out to it."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around

_ADDRESS = "127.0.0.1"
_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_STORE_PARAMETERS = (
    *("host_name", "port", "world_size", "is_master", "timeout"),
    *("wait_for_workers", "multi_tenant", "master_listen_fd", "use_libuv"),
)


def patches() -> Iterator[Patch]:
    store = dist.TCPStore  # type: ignore[attr-defined]
    yield around(store, "__init__", _open_store, "It listens on every interface.", backend="cuda")


def gloo_on_loopback() -> Patch:
    return Patch(os.environ, "GLOO_SOCKET_IFNAME", _INTERFACE, "gloo listens on the host name's address.")


def _open_store(machine: Machine, original: Function, store: object, /, *args: Any, **kwargs: Any) -> None:
    options = dict(zip(_STORE_PARAMETERS, args, strict=False)) | kwargs | {"host_name": _ADDRESS}
    if options.get("is_master") and options.get("master_listen_fd") is None:
        # If the port is taken, torch either shares the server that has it or raises its own error.
        with suppress(OSError):
            listener = socket.create_server((_ADDRESS, options["port"]))
            options |= {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
    original(store, **options)
