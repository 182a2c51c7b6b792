"""Which op a name means: in `--op`, in a report, and in a user's suite."""

import pytest

from harness.common.errors import UsageError
from harness.suite import loading

OWN_OP = """
from hypothesis import strategies as st
from harness import Binding, Op

own = Op("{name}", st.just({{}}))
"""
OWN_BINDING = 'binding = Binding("mine")\nbinding.op("{name}")(lambda: 1)\n'
BUILT_IN = [("repeat", "blksprs"), ("rms_norm", "liger-kernel"), ("adam", "torch"), ("swiglu", "liger-kernel"), ("attention", "fla-core")]  # fmt: skip


@pytest.fixture
def load(write, tmp_path):
    return lambda text: loading.load_suites([write(tmp_path, {"own.py": text}) / "own.py"])


def test_no_two_built_in_ops_have_the_same_name():
    aliases = loading.load_suites().aliases
    assert len(set(aliases.values())) == len(aliases)


@pytest.mark.parametrize(
    ("package", "pattern", "labels"),
    [
        ("blksprs", "softmax", {"softmax": "softmax"}),
        ("liger-kernel", "softmax", {"activations.softmax": "softmax"}),
        ("impl", "blocksparse.softmax", {"softmax": "softmax"}),
        ("impl", "*.softmax", {"activations.softmax": "activations.softmax", "softmax": "softmax"}),
        ("blksprs", "*attention", {"flash_attention": "flash_attention"}),
    ],
)
def test_a_package_with_one_op_of_a_name_calls_it_by_that_name(package, pattern, labels):
    suites = loading.load_suites()
    assert {
        op.name: suites.labels([package])[op.name] for op in suites.select([package], [pattern])
    } == labels


def test_another_family_s_op_is_not_chosen():
    with pytest.raises(UsageError, match="No op of blksprs matches"):
        loading.load_suites().select(["blksprs"], ["activations.softmax"])


def test_a_binding_s_bare_name_is_the_one_in_the_list(load):
    suites = load("from harness import Binding\n" + OWN_BINDING.format(name="softmax"))
    assert suites.select(["mine"], []) == [suites.ops[suites.aliases["blocksparse.softmax"]]]


@pytest.mark.parametrize(("name", "package"), BUILT_IN)
def test_an_op_that_its_suite_binds_stands_beside_the_built_in_one(load, name, package):
    suites = load((OWN_OP + OWN_BINDING).format(name=name))
    (mine,), (built_in,) = suites.select(["mine"], [name]), suites.select([package], [name])
    assert (mine.oracle is None, built_in.oracle is None) == (True, False)
    assert suites.labels([package])[built_in.name] == name


@pytest.mark.parametrize(("name", "package"), BUILT_IN)
def test_an_op_without_a_binding_replaces_the_built_in_one(load, name, package):
    (op,) = load(OWN_OP.format(name=name)).select([package], [name])
    assert (op.name, op.oracle) == (name, None)


def test_an_op_with_the_family_s_name_replaces_it_for_every_package(load):
    suites = load((OWN_OP + OWN_BINDING).format(name="blocksparse.repeat"))
    assert [op.oracle for op in suites.select(["mine", "blksprs"], ["repeat"])] == [None]
