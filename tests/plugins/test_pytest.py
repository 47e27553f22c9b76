"""Each run is a new process, as a user's is, so one suite checks many things."""

import os
import re
import subprocess
import sys
import textwrap
from importlib.metadata import entry_points

import pytest

IS_INSTALLED = any(each.name == "torchstray" for each in entry_points(group="pytest11"))
PLUGIN = "torchstray" if IS_INSTALLED else "torchstray.plugins.pytest"

GPU_SUITE = """
    import unittest, pytest, torch
    from torch import nn

    class Penalty(nn.Module):
        def __init__(self):
            super().__init__()
            self.identity = torch.eye(2)
        def forward(self, x):
            return x - self.identity

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
    def test_runs(seen_by_conftest):
        assert seen_by_conftest == 2
        assert torch.ones(2, device="cuda:1").device == torch.device("cuda:1")

    def test_raises():
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            torch.ones(2).cuda() + torch.ones(2)

    def test_stray():
        Penalty().cuda()(torch.ones(2, 2, device="cuda"))

    def test_caveat():
        torch.compile(nn.ReLU())(torch.ones(2, device="cuda"))

    @pytest.mark.torchstray("xla")
    def test_another_device(torchstray_device):
        assert not torch.cuda.is_available()
        assert torch.ones(2).to(torchstray_device).device.type == "xla"

    class Case(unittest.TestCase):
        def test_back_on_cuda(self):
            assert torch.cuda.device_count() == 2

        def test_beyond_the_simulator(self):
            torch.ones(2, device="xpu")
"""
CONFTEST = """
    import pytest, torch
    COUNT = torch.cuda.device_count()

    @pytest.fixture
    def seen_by_conftest():
        return COUNT
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run_pytest(*options, ini="", **files):
        (tmp_path / "pytest.ini").write_text(f"[pytest]\n{ini}")
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-p", PLUGIN, "--strict-markers", "-rfEs", *options],
            cwd=tmp_path,
            env=environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    return run_pytest


def assert_gpu_suite_ran(output):
    assert "torchstray: simulating cuda:0 to cuda:1" in output
    assert "1 failed, 5 passed, 1 skipped" in output, output
    assert "torchstray: error[unregistered-tensor]: `identity` stayed on cpu" in output
    assert re.search(r"SKIPPED \[1\] test_gpu.py:\d+: There is no xpu device", output)
    assert "torchstray: skipped 1 test as not simulated." in output
    assert "torchstray: caveat: torch.compile ran eagerly." in output
    assert re.search(r"torchstray: ran [1-9]\d* operations on simulated devices", output)


def test_the_flag_runs_gpu_tests_and_explains_their_failures(run_pytest):
    result = run_pytest("--torchstray=cuda", "--torchstray-gpus=2", test_gpu=GPU_SUITE, conftest=CONFTEST)
    assert_gpu_suite_ran(result.stdout)


def test_the_ini_options_reach_xdist_workers(run_pytest):
    pytest.importorskip("xdist")
    ini = "torchstray = cuda\ntorchstray_gpus = 2"
    result = run_pytest(
        "-p", "xdist", "-n", "1", "--max-worker-restart=0", ini=ini, test_gpu=GPU_SUITE, conftest=CONFTEST
    )
    assert_gpu_suite_ran(result.stdout)


def test_what_was_not_simulated_can_fail_and_known_gaps_are_excused(run_pytest):
    source = """
        import unittest, pytest, torch

        def test_limit():
            torch.ones(2, device="xpu")

        def test_catches_the_limit():
            with pytest.raises(Exception):
                torch.ones(2, device="xpu")

        class Case(unittest.TestCase):
            def test_catches_it_too(self):
                self.assertRaises(Exception, torch.ones, 2, device="xpu")

        @pytest.mark.parametrize("device", ["xpu", "cuda"])
        def test_listed(device):
            torch.ones(2, device=device)

        def test_listed_is_only_its_prefix(): ...

        def test_rounding():
            assert False
    """
    ini = "torchstray_gaps =\n  test_some.py::test_listed  # needs Triton\n  *rounding"
    result = run_pytest(
        "--torchstray=cuda", "--torchstray-not-simulated=fail", "-rx", ini=ini, test_some=source
    )
    assert "3 failed, 1 passed, 2 xfailed, 1 xpassed" in result.stdout, result.stdout
    assert "known gap of the simulator: needs Triton" in result.stdout
    assert "torchstray: 3 tests failed as not simulated." in result.stdout
    assert "torchstray: 2 tests in torchstray_gaps failed, as expected." in result.stdout
    assert "torchstray: 1 test in torchstray_gaps passed" in result.stdout


@pytest.mark.slow
def test_a_fault_of_ours_is_status_2(run_pytest, provoked_fault):
    source = """
        import torch
        from torchstray.diagnose import blame

        def test_passes(monkeypatch):
            monkeypatch.setattr(blame, "explain", None)
            try:
                torch.ones(2).cuda() + torch.ones(2)
            except RuntimeError:
                pass
    """
    result = run_pytest("--torchstray=cuda", test_some=source)
    assert (result.returncode, "1 passed" in result.stdout) == (2, True)
    assert "torchstray: caveat: A fault in torchstray" in result.stdout


def test_idle_it_imports_no_torch_and_says_nothing(run_pytest):
    source = """
        import sys
        def test_fails():
            assert False
        def test_no_torch():
            assert "torch" not in sys.modules
    """
    output = run_pytest("-q", test_idle=source).stdout
    assert "1 failed, 1 passed" in output
    assert "torchstray" not in output


def test_the_marker_and_the_fixture_simulate_one_test_and_native_overrides_the_ini(run_pytest):
    source = """
        import pytest, torch

        @pytest.fixture
        def weights():
            yield torch.ones(2, device="cuda:2")
            assert torch.cuda.is_available()

        @pytest.mark.torchstray(gpus=3)
        def test_marked(weights):
            assert weights.device.index == 2

        def test_fixture(torchstray_device):
            assert torch.ones(2).to(torchstray_device).is_cuda

        @pytest.mark.torchstray("tpu")
        def test_bad_device(): ...

        @pytest.mark.torchstray(count=2)
        def test_bad_argument(): ...

        def test_plain():
            assert not torch.cuda.is_available()

        def test_real_error():
            empty = torch.ones(2, device="meta")
            torch.ones(2) + empty
    """
    output = run_pytest("--torchstray=native", ini="torchstray = xla", test_some=source).stdout
    assert "1 failed, 3 passed, 2 errors" in output, output
    assert "@pytest.mark.torchstray: Cannot simulate 'tpu'. Choose from: cuda, xla, mps." in output
    assert "unexpected keyword argument 'count'" in output
    assert "torchstray: error[device-mismatch]: `empty` is on meta" in output


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("-otorchstray=gpu", "there is no device 'gpu'. Choose from: cuda, xla, mps, native."),
        ("-otorchstray_not_simulated=no", "torchstray_not_simulated must be skip or fail, not 'no'."),
        ("--torchstray-gpus=two", "the number of GPUs must be a whole number, not 'two'."),
    ],
)
def test_a_bad_option_is_a_usage_error(run_pytest, option, message):
    result = run_pytest(option)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in result.stdout
