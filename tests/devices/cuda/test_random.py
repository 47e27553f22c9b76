import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from torchstray.devices.simulation import Simulation


def draw(device="cuda", **options):
    return torch.rand(3, device=device, **options).tolist()


@pytest.mark.parametrize(
    "seeders",
    [["manual_seed"], ["manual_seed", "manual_seed_all"], ["manual_seed_all", "manual_seed"]],
)
def test_the_usual_seeding_gives_the_numbers_of_a_cpu_run(seeders):
    torch.manual_seed(3)
    expected = [draw("cpu") for _ in range(3)]
    with Simulation():
        for name in seeders:
            getattr(torch if name == "manual_seed" else torch.cuda, name)(3)
        assert [draw(), draw("cpu"), draw()] == expected


def test_seeding_the_gpu_repeats_its_draws_and_not_the_cpus(gpu):
    rounds = []
    for _ in range(2):
        torch.cuda.manual_seed(5)
        rounds.append((draw("cpu"), draw(), draw()))
    assert rounds[0][0] != rounds[1][0]
    assert rounds[0][1:] == rounds[1][1:]
    assert rounds[0][1] != rounds[0][2]
    assert torch.cuda.initial_seed() == 5


def test_states(two_gpus):
    states = torch.cuda.get_rng_state_all()
    first = draw()
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng():
        assert draw() == first
    assert draw() == first
    with pytest.raises(TypeError, match=r"RNG state must be a torch\.ByteTensor"):
        torch.set_rng_state(torch.get_rng_state().cuda())


def test_the_state_of_a_real_gpu_loads(gpu):
    torch.cuda.set_rng_state(torch.tensor([7] + [0] * 15, dtype=torch.uint8))
    assert torch.cuda.initial_seed() == 7


def test_checkpointing_replays_a_gpus_own_draws(gpu):
    torch.cuda.manual_seed(1)
    x = torch.ones(64, device="cuda", requires_grad=True)
    output = checkpoint(torch.dropout, x, 0.5, True, use_reentrant=True)
    output.sum().backward()
    assert torch.equal(x.grad, output)


def test_a_generator_must_be_of_the_right_type(gpu):
    generator = torch.Generator("cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator)
    assert draw(generator=copy.deepcopy(generator)) == draw(generator=generator)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.empty(2, device="cuda").normal_(generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator but found 'cuda'"):
        torch.randperm(2, generator=generator)


def test_a_state_is_a_seed_and_an_offset(gpu):
    torch.cuda.manual_seed(9)
    assert torch.cuda.get_rng_state().view(torch.int64).tolist() == [9, 0]
    draw()
    state = torch.cuda.get_rng_state()
    assert (state.shape, state.dtype, state.device.type) == ((16,), torch.uint8, "cpu")
    expected = draw()
    torch.cuda.set_rng_state(torch.ByteTensor(state.tolist()))
    assert draw() == expected
    with pytest.raises(RuntimeError, match="RNG state"):
        torch.set_rng_state(state)


def test_a_saved_state_resumes_exactly_in_another_simulation():
    file = io.BytesIO()
    with Simulation():
        generator = torch.Generator("cuda").manual_seed(4)
        draw(generator=generator)
        torch.save(generator.get_state(), file)
        expected = draw(generator=generator)
    with Simulation():
        state = torch.load(io.BytesIO(file.getvalue()))
        assert draw(generator=torch.Generator("cuda").set_state(state)) == expected


def test_the_long_state_of_an_earlier_version_loads(gpu):
    source = torch.Generator().manual_seed(2)
    torch.cuda.set_rng_state(source.get_state())
    assert draw() == draw("cpu", generator=source)


@pytest.mark.parametrize("make", [lambda: torch.Generator("cuda"), lambda: torch.cuda.default_generators[0]])
def test_offsets(gpu, make):
    generator = make().manual_seed(1)
    options = {} if generator in torch.cuda.default_generators else {"generator": generator}
    assert generator.get_offset() == 0
    first, offset, second = draw(**options), generator.get_offset(), draw(**options)
    generator.set_offset(offset)
    assert draw(**options) == second
    draws = []
    for offset in (400, 404, 400, 0):
        generator.set_offset(offset)
        assert (generator.get_offset(), generator.initial_seed()) == (offset, 1)
        draws.append(draw(**options))
    assert draws[1] != draws[0] == draws[2] != draws[3] == first
    with pytest.raises(RuntimeError, match="multiple of 4"):
        generator.set_offset(3)


def test_a_copy_of_the_default_generator_goes_on_from_its_state(gpu):
    torch.cuda.manual_seed(6)
    draw()
    assert draw(generator=copy.deepcopy(torch.cuda.default_generators[0])) == draw()
