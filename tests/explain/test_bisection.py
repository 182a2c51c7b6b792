"""Bisection from a saved report, in a repository whose bug grows."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bisection")]

SUITE = """
    from harness import Binding, Op, lookup
    from harness.strategies import alike, shapes

    double = Op("double", alike(["x"], shapes()), lambda x: 2 * x, dtypes=["float32"])
    binding = Binding("toy")
    binding.op("double")(lambda x: lookup("toy.double")(x))
"""
BODIES = ["x + x", "x * 2", "x * (2 + (x.numel() > 8))", "x * (2 + (8 < x.numel()))", "x * 3"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory, write, git, cli):
    policy = "[tool.harness]\npackage = 'toy'\nsuites = ['suite.py']"
    folder = write(tmp_path_factory.mktemp("bisection"), {"suite.py": SUITE, "pyproject.toml": policy})
    git(folder, "init")
    for body in BODIES:
        write(folder, {"toy/__init__.py": f"def double(x):\n    return {body}\n"})
        git(folder, "add", ".")
        git(folder, "commit", "-m", body)
    report = cli(
        "gate", "git:HEAD~4", ".", "--only", "numerics", "--no-causes", "--cases", 1, cwd=folder
    ).folder
    return folder, git(folder, "rev-list", "--reverse", "HEAD").split(), report


def test_the_saved_case_leads_and_the_last_good_commit_gets_the_whole_search(cli, repository):
    folder, commits, report = repository
    done = cli("bisect", "--report", report, "--cases", 1, cwd=folder)
    assert (done.status, done.out.splitlines()[-1]) == (0, f"The first bad one is git:{commits[2]}."), (
        done.out
    )
    assert "the two ends" not in done.err
    # The smallest case passes there, and a larger one does not.
    assert [line.split()[1] for line in done.out.splitlines() if commits[3] in line] == ["good", "bad"]
    assert "(step 1 of about 2), " in done.err


def test_a_report_whose_regression_the_bad_end_lacks_is_refused(cli, repository):
    folder, _, report = repository
    done = cli("bisect", "git:HEAD~4", "git:HEAD~3", "--report", report, cwd=folder)
    assert (done.status, "does not have that report's regression" in done.err) == (3, True)


@pytest.mark.parametrize("arguments", [[], ["1.0"]])
def test_it_needs_two_targets_or_a_report(cli, arguments):
    done = cli("bisect", *arguments)
    assert (done.status, "Give GOOD and BAD" in done.err) == (2, True)
