import pytest

TIED = """
    encoder, decoder = nn.Linear(4, 4), nn.Linear(4, 4)
    decoder.weight = {}  {}
    encoder.to("{device}")
    decoder.to("{device}")
    {}
    decoder(encoder(torch.ones(4, device="{device}")))
"""


@pytest.mark.parametrize(
    ("device", "tie"), [("cuda", "nn.Parameter(encoder.weight)"), ("xla", "encoder.weight")]
)
def test_a_tie_between_models_that_move_one_by_one(device, tie, as_marked):
    (finding,) = as_marked(TIED.format(tie, "# error: split-tie weight", "", device=device), device=device)
    assert finding.help.startswith("decoder.weight = ")
    as_marked(TIED.format(tie, "", finding.help, device=device), device=device)


def test_one_parameter_in_two_models_stays_tied_on_cuda(as_marked):
    as_marked(TIED.format("encoder.weight", "", "", device="cuda"))


def test_models_that_share_a_checkpoint_are_not_tied(as_marked):
    as_marked("""
        state = nn.Linear(4, 4).state_dict()
        online, target = nn.Linear(4, 4), nn.Linear(4, 4)
        for model in (online, target):
            model.load_state_dict(state, assign=True)
        online.cuda(), target.cuda()
        target(online(ones()))
    """)


def test_an_alias_in_a_variable_is_taken_again_and_not_moved(as_marked):
    (finding,) = as_marked("""
        norm = nn.BatchNorm1d(4)
        mean = norm.running_mean  # error: stale-alias mean
        norm.cuda()
        ones() - mean
    """)
    assert finding.help == "mean = norm.running_mean  # take it after the move"


def test_a_write_to_the_old_memory(as_marked):
    as_marked("""
        model = nn.Linear(4, 4)
        state, offloaded = model.state_dict(), model.bias.data
        model.cuda()
        state["weight"].copy_(torch.eye(4))  # warning: stale-alias
        offloaded.copy_(model.bias.data)
    """)
