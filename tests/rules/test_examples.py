"""Every example in the catalogue is a program, and gets the verdict that its page gives it."""

import json

import pytest
from click.testing import CliRunner

from torchstray.cli import main
from torchstray.rules import Rule
from torchstray.rules.catalogue import page


@pytest.fixture
def rules_broken_by(tmp_path):
    def run(program, rule):
        script, report = tmp_path / "example.py", tmp_path / "report.json"
        script.write_text(program)
        options = ["--device", "xla" if "torch_xla" in program else "cuda", "--format", "json"]
        options += ["--profile"] * (rule is Rule.REPEATED_TRANSFER)
        if program.startswith("# torchstray run "):
            options += program.partition("\n")[0].split()[3:]
        result = CliRunner().invoke(main, ["run", *options, "--output", str(report), str(script)])
        findings = json.loads(report.read_text())["findings"]
        broken = {each["rule"] for each in findings if each["severity"] != "note" or each["rule"] == rule}
        assert broken or result.exit_code == 0, result.output
        return broken

    return run


@pytest.mark.parametrize("rule", Rule)
def test_the_wrong_example(rule, rules_broken_by):
    assert rules_broken_by(page(rule).wrong, rule) == {rule}


@pytest.mark.parametrize("rule", Rule)
def test_the_right_example(rule, rules_broken_by):
    assert rules_broken_by(page(rule).right, rule) == set()


@pytest.mark.parametrize("rule", Rule)
def test_check_fixes_the_wrong_example_as_the_page_says(rule, rules_broken_by):
    wrong, verdict = page(rule).wrong, page(rule).fix_safety.partition(".")[0]
    safely, anyhow = (
        CliRunner().invoke(main, ["check", "--fix", *flags, "-"], input=wrong).stdout
        for flags in ([], ["--unsafe-fixes"])
    )
    assert (safely != wrong, anyhow != wrong) == (verdict == "Safe", verdict in ("Safe", "Unsafe"))
    if anyhow != wrong:
        assert rules_broken_by(anyhow, rule) == set()


def test_an_example_that_crashes_is_not_taken_for_a_right_one(rules_broken_by):
    with pytest.raises(AssertionError, match="NameError"):
        rules_broken_by("undefined", Rule.SPLIT_TIE)
