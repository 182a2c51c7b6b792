"""Cases for tests that go around the search."""

from harness.search.seeds.drawn import DrawnSeeds
from harness.suite.loading import Suites


def make_case(op, input_class, args, seed):
    return DrawnSeeds(Suites((), {op.name: op}, ()), op, seed, cases=1).case(input_class, args)
