"""Runs each command that it reads in a fork of itself, so that torch is imported once for all the tests."""

import json
import os
import random
import runpy
import sys
import traceback

import numpy
import torch

import torchstray.fixing.search  # noqa: F401
from torchstray import cli
from torchstray.compat.imports import import_compiler


def execute(program, *arguments):
    if program == "torchstray":
        sys.argv = [program, *arguments]
        cli.main()
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
    sys.argv = list(arguments)
    runpy.run_path(arguments[0], run_name="__main__")


def serve(folder, streams, words):
    os.chdir(folder)
    for descriptor, name in enumerate(streams, 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    status = 0
    try:
        execute(*words)
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    import_compiler()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            serve(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
