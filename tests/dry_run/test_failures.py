"""Which exceptions a shortcut may have caused."""

import pytest

LOOP = """
        losses, config = [], {"rate": 1}
        for step in range(1000):
            train()
            losses.append(1.0)
            if losses[-1] < 0:
                late = config["late"] = model.late = 1
"""


@pytest.mark.parametrize(
    "line",
    [
        "losses[500]",
        "late",
        "model.late",
        "config['late']",
        "assert len(losses) == 1000",
        "torch.tensor(losses) + torch.ones(1000)",
        "torch.tensor(losses).view(10, 100)",
        "__import__('random').sample(losses, 100)",
        "torch.load('checkpoint-500.pt')",
        "dict(enumerate(losses))[700]",
    ],
)
def test_an_error_about_counts_may_follow_a_cut(shortened, line):
    assert shortened(f"{LOOP}        {line}").failure.may_follow_cut


@pytest.mark.parametrize(
    "line",
    [
        "modle.eval()",
        "config['rtae']",
        "model.sample()",
        "model(torch.ones(3, device='cuda'))",
        "torch.save(model, 'no/such/folder/best.pt')",
        "import no_such_module",
        "len(1, 2)",
        "raise ValueError('the size is wrong')",
    ],
)
def test_other_errors_are_the_programs_own(shortened, line):
    failure = shortened(f"{LOOP}        pass\n        pass\n        pass\n        {line}").failure
    assert (failure.may_follow_cut, failure.stand_in_read) == (False, None)


def test_a_check_of_a_made_up_value_names_the_line_that_read_it(shortened):
    failure = shortened("""
        loss = torch.randn(4000, 4000, device="cuda").square().mean().item()
        assert loss < -1
    """).failure
    assert failure.stand_in_read.line == 2
