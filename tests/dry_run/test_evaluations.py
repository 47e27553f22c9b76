"""Evaluation counts as reached only if the trained model, or one like it, was evaluated."""

import pytest

from torchstray.dry_run.journal import Journal, Reached


@pytest.mark.parametrize(
    ("source", "is_evaluation"),
    [
        ("with torch.no_grad(): infer()", True),
        ("model.eval(); infer()", True),
        ("nn.Linear(2, 2).eval()(torch.ones(2))", True),
        ("with torch.no_grad(): nn.Linear(2, 3).eval()(torch.ones(2))", False),
        ("with torch.no_grad(): nn.Linear(2, 2)(torch.ones(2))", False),
        ("nn.Sequential(nn.Linear(2, 2).eval())(torch.ones(2))", False),
    ],
    ids=["no gradients", "eval mode", "a copy", "a frozen encoder", "a target network", "a frozen layer"],
)
def test_what_counts_as_evaluation(shortened, tmp_path, source, is_evaluation):
    assert shortened(f"\ntrain()\n{source}\ntrain()").seen == []
    assert (Reached.EVALUATION in Journal(tmp_path).entries(Reached)) == is_evaluation
