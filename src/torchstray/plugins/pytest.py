"""The pytest plugin. Every pytest run loads it, so it imports torch only when a simulation is asked for."""

import sys
from collections.abc import Generator
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from torchstray.device_names import BACKENDS, NATIVE
from torchstray.plugins.gaps import KnownGap, caught_limits_raised, simulator_limit_in
from torchstray.plugins.switch import Setting, Switch
from torchstray.report.statuses import UNUSABLE

if TYPE_CHECKING:
    import torch

_DEVICES = (*BACKENDS, NATIVE)
_DEVICE_HELP = "Run every test on a simulated device. native only explains real device errors."
_GPUS_HELP = "How many devices to simulate. The default is 1."
_ACTIONS = ("skip", "fail")
_ACTION_HELP = "What to do with a test that needs what cannot be simulated. The default is skip."
_GAPS_HELP = "Tests that are known to fail in a simulation, one a line: `ID-OR-PATTERN # reason`."
_NOT_SIMULATED = "torchstray_not_simulated"
"""A property of a test, in its reports and in JUnit XML. Its value is the reason."""
_KNOWN_GAP = "known gap of the simulator: "

_SWITCH = pytest.StashKey[Switch]()
_CHOICE = pytest.StashKey[Setting]()
"""What the options ask for. Its device is empty if they ask for nothing."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchstray", "simulated accelerators")
    group.addoption("--torchstray", choices=_DEVICES, help=_DEVICE_HELP)
    group.addoption("--torchstray-gpus", metavar="N", help=_GPUS_HELP)
    group.addoption("--torchstray-not-simulated", choices=_ACTIONS, help=_ACTION_HELP)
    parser.addini("torchstray_not_simulated", _ACTION_HELP, default="skip")
    parser.addini("torchstray_gaps", _GAPS_HELP, type="linelist")
    parser.addini("torchstray", _DEVICE_HELP)
    parser.addini("torchstray_gpus", _GPUS_HELP, type="int", default=1)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Conftest files and test modules ask `torch.cuda.is_available()` as they are imported."""
    _start(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", 'torchstray(device="cuda", gpus=1): run on a simulated device.')
    if _SWITCH not in config.stash:  # A conftest file's `pytest_plugins` loaded us.
        _start(config)
    if (action := _action(config)) not in _ACTIONS:
        raise pytest.UsageError(f"torchstray: torchstray_not_simulated must be skip or fail, not {action!r}.")


def _action(config: pytest.Config) -> str:
    return str(config.getoption("torchstray_not_simulated") or config.getini("torchstray_not_simulated"))


def _start(config: pytest.Config) -> None:
    config.stash[_SWITCH] = switch = Switch()
    config.add_cleanup(lambda: switch.turn_to(None))
    try:
        config.stash[_CHOICE] = _choice(config)
        switch.turn_to(_session_setting(config))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"torchstray: {error}") from None


def _choice(config: pytest.Config) -> Setting:
    flags = vars(config.known_args_namespace) | {k: v for k, v in vars(config.option).items() if v}
    device = flags.get("torchstray") or config.getini("torchstray")
    gpus = str(flags.get("torchstray_gpus") or config.getini("torchstray_gpus"))
    if device and device not in _DEVICES:
        raise ValueError(f"there is no device {device!r}. Choose from: {', '.join(_DEVICES)}.")
    if not gpus.isdecimal():
        raise ValueError(f"the number of GPUs must be a whole number, not {gpus!r}.")
    return Setting(device, int(gpus))


def _session_setting(config: pytest.Config) -> Setting | None:
    choice = config.stash[_CHOICE]
    return choice if choice.device in BACKENDS else None


def _test_setting(item: pytest.Item) -> Setting:
    """What the marker leaves out is taken from the options."""
    marker = item.get_closest_marker("torchstray")
    usual = _session_setting(item.config) or replace(item.config.stash[_CHOICE], device="cuda")

    def torchstray(device: str = usual.device, gpus: int = usual.gpus) -> Setting:
        return Setting(device, gpus)

    return torchstray(*marker.args, **marker.kwargs) if marker else usual


def _simulate_for(item: pytest.Item) -> Setting:
    try:
        setting = _test_setting(item)
        item.config.stash[_SWITCH].turn_to(setting)
    except (TypeError, ValueError) as error:
        problem = str(error).rpartition("<locals>.")[2]
        raise pytest.fail.Exception(f"@pytest.mark.torchstray: {problem}", pytrace=False) from None
    return setting


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("torchstray"):
        _simulate_for(item)
    if item.config.stash[_SWITCH].setting or "torchstray_device" in getattr(item, "fixturenames", ()):
        gaps = map(KnownGap.parse, item.config.getini("torchstray_gaps"))
        if gap := next((each for each in gaps if each.covers(item.nodeid)), None):
            item.add_marker(pytest.mark.xfail(reason=f"{_KNOWN_GAP}{gap.reason}", strict=False))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    with caught_limits_raised() if item.config.stash[_SWITCH].setting else nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        item.config.stash[_SWITCH].turn_to(_session_setting(item.config))


@pytest.fixture
def torchstray_device(request: pytest.FixtureRequest) -> "torch.device":
    """A simulated device: that of the test's `torchstray` marker, else of --torchstray, else cuda."""
    import torch

    return torch.device(f"{_simulate_for(request.node).device}:0")


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """This runs after unittest's plugin has put its failure in `call`, and before that is reported."""
    stash = item.config.stash
    is_asked_for = stash[_SWITCH].setting or stash[_CHOICE].device
    if call.excinfo is None or not is_asked_for or "torch" not in sys.modules:
        return
    from torchstray.plugins.excepthooks import explain

    limit = simulator_limit_in(call.excinfo.value)
    if limit is None:
        explain(call.excinfo.value)
        return
    item.user_properties.append((_NOT_SIMULATED, str(limit)))
    if _action(item.config) == "skip":
        # It neither passed nor failed: it needs real hardware, as it did without the simulation.
        try:
            raise pytest.skip.Exception(str(limit), _use_item_location=True)
        except pytest.skip.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()


def pytest_report_header(config: pytest.Config) -> str | None:
    setting = _session_setting(config)
    return f"torchstray: simulating {setting}" if setting else None


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    switch = session.config.stash[_SWITCH]
    if (output := getattr(session.config, "workeroutput", None)) is not None:
        output["torchstray"] = switch.account()
    elif caveats := switch.account()[1]:
        from torchstray.report.report import Report

        if Report(caveats=tuple(caveats)).faults:
            session.exitstatus = UNUSABLE


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """An xdist worker has finished. One that crashed has no output."""
    if account := getattr(node, "workeroutput", {}).get("torchstray"):
        node.config.stash[_SWITCH].count(*account)


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
    operations, caveats = config.stash[_SWITCH].account()
    unjudged = _unjudged(terminalreporter.stats)
    if operations or caveats or unjudged or _session_setting(config):
        from torchstray.report.wording import counted, printable

        for line in (
            *(f"caveat: {printable(caveat)}" for caveat in caveats),
            f"ran {counted(operations, 'operation')} on simulated devices.",
            *(sentence.format(counted(tests, "test")) for sentence, tests in unjudged.items()),
        ):
            terminalreporter.write_line(f"torchstray: {line}")


def _unjudged(reports: dict[str, list[Any]]) -> dict[str, int]:
    """Sentences on the tests whose result says nothing about the device, and how many each is about."""
    skipped, failed = (
        sum(_NOT_SIMULATED in dict(getattr(each, "user_properties", ())) for each in group)
        for group in (reports.get("skipped", []), [*reports.get("failed", []), *reports.get("error", [])])
    )
    known, closed = (
        sum(
            each.wasxfail.startswith(_KNOWN_GAP)
            for each in reports.get(outcome, [])
            if hasattr(each, "wasxfail")
        )
        for outcome in ("xfailed", "xpassed")
    )
    sentences = {
        "skipped {} as not simulated. --torchstray-not-simulated=fail makes them fail.": skipped,
        "{} failed as not simulated.": failed,
        "{} in torchstray_gaps failed, as expected.": known,
        "{} in torchstray_gaps passed, and can be taken off the list.": closed,
    }
    return {sentence: tests for sentence, tests in sentences.items() if tests}
