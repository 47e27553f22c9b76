"""Reading the gradient of a tensor that was moved after it was made to need one."""

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")
PROGRAM = """
x = torch.ones(4, requires_grad=True)
{}
(probe * 3).sum().backward()
print(probe.grad is None)
"""


@pytest.mark.parametrize(
    "line",
    [
        "probe = torch.ones(4, requires_grad=True).cuda()",
        "probe = x.to('cuda')",
        "probe = nn.Parameter(x).cuda()",
    ],
)
def test_it_is_blamed_on_the_move_and_the_help_gives_the_gradient(as_marked, capsys, line):
    (finding,) = as_marked(PROGRAM.format(f"{line}  # error: moved-leaf probe"))
    as_marked(
        PROGRAM.format(f"{line}\n{finding.help}" if "after this line" in finding.help else finding.help)
    )
    assert capsys.readouterr().out.split() == ["True", "False"]


def test_reading_the_leaf_or_reading_before_backward_is_fine(as_marked):
    as_marked("""
        x = torch.ones(4, requires_grad=True)
        moved = x.cuda()
        assert moved.grad is None
        moved.sum().backward()
        assert x.grad is not None
    """)
