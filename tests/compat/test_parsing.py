import ast
import gc

from torchstray.compat.parsing import parse


def test_a_parse_is_not_broken_by_one_that_the_collector_would_start():
    def parse_another(*_):
        ast.parse("x")

    gc.callbacks.append(parse_another)
    try:
        tree = parse("x = f(g(1))\n" * 1000)
    finally:
        gc.callbacks.remove(parse_another)
    assert (len(tree.body), gc.isenabled()) == (1000, True)
