import collections
import functools

from torchstray.state.object_graph import ObjectGraph
from torchstray.state.walk import Walk
from torchstray.state.writing import Writer


class Thing:
    pass


def replaced(root, old, new, *, copies=False):
    references, writer = ObjectGraph(), Writer()
    nodes = [references.add(reference) for reference in Walk(root)]
    references.mark_shared(nodes if copies else ())
    writer.replace(references.find(old), new)
    return nodes[0].value, writer


def test_a_mutable_holder_is_written_and_an_immutable_one_is_rebuilt_once():
    old, new = Thing(), Thing()
    shared = (1, old, (old,))
    root = [shared, collections.OrderedDict(a=shared, b=2), {old: old}]
    assert replaced(root, old, new)[0] is root
    assert root == [(1, new, (new,)), {"a": root[0], "b": 2}, {new: new}]
    assert root[0] is root[1]["a"]
    assert shared[1] is old


def test_a_cycle_through_a_tuple_is_kept():
    old, new, inner = Thing(), Thing(), []
    inner.append((inner, old))
    root, _ = replaced(inner[0], old, new)
    assert root[1] is new
    assert root[0][0] is root


def test_a_borrowed_structure_is_copied_only_where_it_changes():
    old, new = Thing(), Thing()
    original = {"changed": [old], "same": [Thing()]}
    original["self"] = original
    root, _ = replaced(original, old, new, copies=True)
    assert (root["changed"], original["changed"]) == ([new], [old])
    assert root["same"] is original["same"]
    assert root["self"] is root


def test_functions_are_rebuilt_and_keep_sharing_their_variables():
    value, new = Thing(), Thing()

    def get(depth=1):
        return get(depth - 1) if depth else value

    def put(other):
        nonlocal value
        value = other

    root, _ = replaced([get, put], value, new)
    assert (root[0](), get()) == (new, value)
    root[1](3)
    assert root[0]() == 3


def test_a_place_that_was_changed_meanwhile_is_left():
    old, root, references = Thing(), Thing(), ObjectGraph()
    root.held = old
    for reference in Walk(root):
        references.add(reference)
    root.held = "newer"
    Writer().replace(references.find(old), Thing())
    assert root.held == "newer"


def test_a_memo_is_refused():
    make = functools.cache(Thing)
    old = make()
    _, writer = replaced([make], old, Thing())
    assert [node.path for node in writer.refused] == ["[0](...)"]
    assert make() is old


def test_a_walk_can_be_kept_out_of_a_holding():
    paths = [held.path for held in Walk({"in": [Thing()], "out": [Thing()]}, lambda held: held.key != "out")]
    assert paths == ["", "['in']", "['out']", "['in'][0]"]
