"""Ways in which a gate could pass a change that it never judged, or fail a checkout that nobody changed."""

import pytest

pytestmark = pytest.mark.slow

CONFIG = '[tool.harness]\npackage = "toy"\nsuites = ["suite.py"]\n'
SUITE = """
from harness import Binding, Op, lookup
from harness.strategies import alike, shapes

binding = Binding("toy")
rows = alike(["x"], shapes(), grad=False)
double = Op("double", rows, lambda x: 2 * x, dtypes=["float32", "bfloat16"])
binding.op("double")(lambda x: lookup("toy.double")(x))
"""
RIGHT = "def double(x):\n    return x * 2\n"
WRONG = RIGHT.replace("2", "3")


@pytest.fixture
def project(cli, git, write, tmp_path):
    class Project:
        folder = tmp_path

        def commit(self, files):
            write(tmp_path, {"pyproject.toml": CONFIG, "suite.py": SUITE, "toy/__init__.py": RIGHT} | files)
            for step in (["init"], ["add", "."], ["commit", "-m", "base"]):
                git(tmp_path, *step)

        def gate(self, edits, *flags):
            write(tmp_path, edits)
            return cli(
                "gate",
                "git:HEAD",
                ".",
                "--only",
                "numerics",
                "--no-causes",
                "--cases",
                1,
                *flags,
                cwd=tmp_path,
            )

    return Project()


def test_a_change_cannot_edit_its_oracle_in_a_helper(project):
    suite = "from .helpers.truth import double as oracle" + SUITE.replace("lambda x: 2 * x", "oracle")
    project.commit({"suite.py": suite, "helpers/truth.py": RIGHT})
    done = project.gate({"toy/__init__.py": WRONG, "helpers/truth.py": WRONG}, "--base-policy")
    assert (done.status, "edits what judges it: helpers/truth.py" in done.words) == (1, True)


def test_kept_outcomes_go_when_a_helper_changes(project):
    lazy = (
        "def call(x):\n    from .helpers.calls import call\n    return call(x)\nbinding.op('double')(call)\n"
    )
    unbound = "    if x.dtype.itemsize == 2:\n        raise Unsupported('not yet')\n"
    helper = "from harness import Unsupported, lookup\ndef call(x):\n{}    return lookup('toy.double')(x)\n"
    project.commit({"suite.py": SUITE + lazy, "helpers/calls.py": helper.format(unbound)})
    refusing = RIGHT.replace("    return", "    assert x.dtype.itemsize > 2\n    return")
    assert project.gate({"toy/__init__.py": refusing}).status == 0
    assert project.gate({"helpers/calls.py": helper.format("")}).status == 1


def test_shards_of_different_trees_are_not_merged(cli, project):
    project.commit({})
    first = project.gate({}, "--shard", "1/2")
    second = project.gate({"toy/__init__.py": WRONG}, "--shard", "2/2")
    done = cli("merge", first.folder, second.folder)
    assert (done.status, "different runs" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("lambda x: lookup('toy.duoble')(x)", "op other ran on no release: it has no toy.duoble"),
        ("lambda x: [lookup('toy.double')(x), None][1]", "binding of other returns nothing"),
    ],
)
def test_an_op_of_the_project_s_own_suite_that_checks_nothing_is_no_pass(project, binding, words):
    project.commit({"suite.py": f"{SUITE}other = Op('other', rows)\nbinding.op('other')({binding})"})
    done = project.gate({})
    assert (done.status, words in done.words) == (3, True), done.out


def test_an_import_that_switches_a_patch_on_gets_the_whole_search(project):
    patch = "import toy\ntoy.double = lambda x: x * (2 if x.numel() > 1 else 3)\n"
    project.commit({"toy/patch.py": patch})
    done = project.gate({"toy/__init__.py": RIGHT + "from . import patch\n"})
    assert (done.status, done.report["unchanged"]) == (1, [])


def test_a_namespace_package_imports_its_sibling(project, write, tmp_path_factory, monkeypatch):
    site = write(tmp_path_factory.mktemp("site"), {"acme/core/__init__.py": "TWO = 2"})
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    suite = SUITE.replace('Binding("toy")', 'Binding("toy", module="acme.toy")').replace(
        '"toy.double"', '"acme.toy.double"'
    )
    project.commit(
        {
            "suite.py": suite,
            "src/acme/toy/__init__.py": "from acme.core import TWO\n" + RIGHT.replace("2", "TWO"),
        }
    )
    assert project.gate({}).status == 0


def test_a_linked_folder_and_a_file_called_report_json_are_part_of_the_working_tree(project):
    (project.folder / "toy").mkdir()
    (project.folder / "toy/common").symlink_to("../shared")
    module = "import pathlib\nfrom .common import ONE\nTWO = ONE + int(pathlib.Path(__file__).with_name('tuning').joinpath('report.json').read_text())\n"
    project.commit(
        {
            "toy/__init__.py": module + RIGHT.replace("2", "TWO"),
            "shared/__init__.py": "ONE = 1",
            "toy/tuning/report.json": "1",
        }
    )
    done = project.gate({})
    assert (done.status, done.report["changed_lines"]) == (0, 0), done.out
