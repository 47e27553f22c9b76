import collections
import dataclasses
import functools
import inspect
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as dist
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import torchstray
from torchstray import move
from torchstray.state.reference import ReferenceKind
from torchstray.state.walk import Walk, walk

pytestmark = pytest.mark.filterwarnings("error:torchstray")

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    value: object


def test_a_batch_is_copied_with_its_types_and_sharing(cuda):
    x, tokens = torch.ones(2), [torch.arange(2)]
    batch = collections.OrderedDict(
        pair=Pair(x, "text"),
        sample=Sample(x),
        lists=collections.defaultdict(list, a=tokens, b=tokens),
        user=collections.UserDict(x=x),
        packed=pack_sequence([x]),
    )
    batch["self"] = batch
    moved = move(batch, cuda, torch.float16)
    assert [type(value) for value in moved.values()] == [type(value) for value in batch.values()]
    assert moved["pair"].first is moved["sample"].value is moved["user"]["x"]
    assert (moved["pair"].first.device, moved["pair"].first.dtype) == (cuda, torch.float16)
    assert moved["lists"]["a"] is moved["lists"]["b"]
    assert (moved["lists"]["a"][0].dtype, moved["lists"]["new"]) == (torch.int64, [])
    assert (moved["packed"].data.is_cuda, moved["packed"].batch_sizes.is_cuda) == (True, False)
    assert moved["self"] is moved
    assert not any(holding.value.is_cuda for holding in walk(batch))


def test_gradients_flow_back_and_views_stay_views():
    weight = nn.Parameter(torch.ones(2))
    doubled = weight * 2
    moved = move([weight, doubled, doubled[:1], doubled.expand(500, 2)], torch.float64)
    sum(part.sum() for part in moved).backward()
    assert weight.grad.tolist() == [1005, 1003]
    assert weight.dtype == torch.float32
    assert len({part.untyped_storage().data_ptr() for part in moved[1:]}) == 1


def test_it_takes_the_arguments_of_to():
    x = torch.ones(1, 2, 2, 2)
    assert move(x, torch.ones(1).double()).dtype == torch.float64
    assert move([x], device="meta", non_blocking=True)[0].is_meta
    assert move([x], memory_format=torch.channels_last)[0].is_contiguous(memory_format=torch.channels_last)
    assert move([x], "cpu")[0] is x
    assert move([x], "cpu", copy=True)[0] is not x
    assert (move(3, "meta"), move(None, "meta"), move("text", "meta")) == (3, None, "text")
    with pytest.raises(RuntimeError, match="gpu"):
        move([x], "gpu")


def test_a_module_moves_in_place_and_stays_unrepaired(bag, device):
    model = bag(layers=[nn.Linear(1, 1)], table=torch.ones(1), head=nn.LSTM(1, 1))
    weight, attributes = model.head.weight_hh_l0, set(vars(model))
    assert move(model, device) is model
    assert {held.value.device.type for held in walk(model) if isinstance(held.value, torch.Tensor)} == {
        device
    }
    assert model.head.weight_hh_l0 is weight
    assert set(vars(model)) == attributes


@pytest.mark.parametrize("name", ["Adam", "NAdam", "ASGD", "RMSprop", "Adafactor", "LBFGS"])
def test_an_optimizer_goes_on_training(cuda, name):
    model = nn.Linear(2, 2)
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones_like(model.bias)).square().sum()
        loss.backward()
        return loss

    first = optimizer.step(closure).item()
    assert move((model, optimizer), cuda, torch.float64) == (model, optimizer)
    assert move(optimizer, cuda) is optimizer
    state = [holding.value for holding in walk(list(optimizer.state.values())) if holding.value.dim()]
    assert {(tensor.device, tensor.dtype) for tensor in state} == {(cuda, torch.float64)}
    assert optimizer.step(closure).item() < first


def test_an_iterator_is_reported():
    with pytest.warns(UserWarning, match=r"`\['rest'\]` cannot be written"):
        move({"rest": iter([torch.ones(1)])}, "meta")


def example_of(kind):
    half, two, eye = torch.full((2,), 0.5), torch.full((2,), 2.0), torch.eye(2)
    normal = dist.Normal(half, two)
    transforms = [
        dist.AffineTransform(half, two, cache_size=1).inv,
        dist.ExpTransform(),
        dist.PowerTransform(two),
    ]
    special = {
        "Binomial": (two, half),
        "ContinuousBernoulli": (half / 2,),
        "GeneralizedPareto": (half, two, half),
        "Independent": (normal, 1),
        "LKJCholesky": (2, two),
        "LowRankMultivariateNormal": (half, eye, two),
        "MixtureSameFamily": (dist.Categorical(half), normal),
        "Multinomial": (3, half),
        "MultivariateNormal": (half, eye),
        "NegativeBinomial": (two, half),
        "RelaxedBernoulli": (two, half),
        "RelaxedOneHotCategorical": (two[0], half),
        "TransformedDistribution": (normal, [dist.ComposeTransform(transforms)]),
        "Uniform": (half, two),
        "Wishart": (two + 2, eye),
    }
    parameters = inspect.signature(kind).parameters.values()
    required = sum(parameter.default is parameter.empty for parameter in parameters)
    return kind(*special.get(kind.__name__, [two] * required or [half]))


DISTRIBUTIONS = [
    kind
    for kind in vars(dist).values()
    if inspect.isclass(kind) and issubclass(kind, dist.Distribution)
    if kind not in (dist.Distribution, dist.ExponentialFamily)
]


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("kind", DISTRIBUTIONS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("is_in_a_model", [False, True])
def test_every_distribution_moves_samples_and_scores_the_same(bag, cuda, kind, is_in_a_model):
    torch.manual_seed(0)
    original = example_of(kind)
    value = original.sample()
    expected = original.log_prob(value)  # This also fills its lazy properties.
    moved = torchstray.repair(bag(prior=original)).cuda().prior if is_in_a_model else move(original, cuda)
    assert type(moved) is kind
    assert moved.sample((3,)).device == cuda
    torch.testing.assert_close(moved.log_prob(value.cuda()).cpu(), expected)
    torch.testing.assert_close(original.log_prob(value), expected)


def test_a_moved_transform_is_inverted_by_its_own_inverse():
    transform = dist.AffineTransform(torch.ones(1), torch.ones(1))
    inverse = transform.inv
    assert move(transform, "meta").inv(torch.ones(1, device="meta")).is_meta
    assert move(inverse, "meta").inv.loc.is_meta
    assert transform.inv is inverse


def closure_over(items):
    return lambda: items


MAKERS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda items: dict(enumerate(items)),
    "deque": collections.deque,
    "pair": lambda items: Pair(items[0], items[-1]),
    "sample": lambda items: Sample(items[0]),
    "namespace": lambda items: types.SimpleNamespace(**{f"a{i}": item for i, item in enumerate(items)}),
    "closure": lambda items: closure_over(tuple(items)),
    "partial": lambda items: functools.partial(print, *items),
    "tensor": lambda items: torch.ones(2),
    "parameter": lambda items: nn.Parameter(torch.ones(2)),
    "buffer": lambda items: nn.Buffer(torch.ones(2)),
    "normal": lambda items: dist.Normal(torch.ones(2), 1.0),
    "layer": lambda items: nn.Linear(1, 1),
}
INDICES = st.integers(0, 30)
STEPS = st.tuples(st.sampled_from([*MAKERS, "module"]), st.lists(INDICES, min_size=1, max_size=3))


def nesting(bag, steps, links):
    """Each object holds earlier ones, which makes sharing. Links to any other make cycles."""
    pool = [torch.ones(2), []]
    for name, picks in steps:
        items = [pool[-1 - pick % len(pool)] for pick in picks]
        make = MAKERS.get(name, lambda items: bag(**{f"a{i}": item for i, item in enumerate(items)}))
        pool.append(make(items))
    model = bag(first=pool[-1], rest=pool[::2])
    pool.append(model)
    lists = [value for value in pool if type(value) is list]
    for source, target in links:
        lists[source % len(lists)].append(pool[target % len(pool)])
    return model


def follow(value, route):
    """As the model's own code would."""
    for slot, key in route:
        if slot is ReferenceKind.CELL:
            value = value.__closure__[key].cell_contents
        else:
            value = value[key] if slot is ReferenceKind.ITEM else getattr(value, key)
    return value


def partition(model, routes):
    """For each route, the first one that leads to the same object."""
    values, first = [follow(model, route) for route in routes], {}
    return [first.setdefault(id(value), index) for index, value in enumerate(values)]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, max_size=12), st.lists(st.tuples(INDICES, INDICES), max_size=3), st.booleans())
def test_random_nestings_move_whole_and_keep_their_sharing(bag, steps, links, is_repaired):
    model = nesting(bag, steps, links)
    routes = [[(step.slot, step.key) for step in held.lineage()][-2::-1] for held in Walk(model)]
    before = partition(model, routes)
    if is_repaired:
        torchstray.repair(model).to("meta")
    else:
        move(model, "meta")
    assert partition(model, routes) == before
    tensors = [held.value for held in walk(model) if isinstance(held.value, torch.Tensor)]
    assert all(tensor.is_meta for tensor in tensors)
    if is_repaired:
        assert {id(t) for t in tensors if t.requires_grad} == set(map(id, model.parameters()))
        assert len(model.state_dict()) >= len(list(model.parameters()))


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.count = inner, torch.zeros(())
        self.slow = [each.detach().clone() for each in inner.param_groups[0]["params"]]


@pytest.mark.parametrize("follows_model", [False, True])
def test_an_optimizers_own_attributes_move(cuda, follows_model):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = Lookahead(torch.optim.SGD(model.parameters(), momentum=0.9))
    model(torch.ones(2)).sum().backward()
    optimizer.inner.step()
    if follows_model:
        torchstray.repair(model, optimizer=optimizer)[1].to(cuda)
        assert all(each.is_cpu for each in optimizer.slow)
        model.to(cuda)
    else:
        torchstray.move(optimizer, cuda)
        assert model[0].weight.is_cpu
    assert {each.device for each in optimizer.slow} == {cuda}
    assert optimizer.inner.state[model[0].weight]["momentum_buffer"].device == cuda
    assert optimizer.count.is_cpu
