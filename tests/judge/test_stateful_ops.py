"""A running mean whose new release forgets its state on resuming, and changes a default."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stateful")]

PACKAGE = """
class Mean:
    def __init__(self, start, decay={decay}):
        self.value, self.decay = start.clone(), decay
    def update(self, gradient):
        self.value = self.decay * self.value + (1 - self.decay) * {gradient}
    def resumed(self):
        return Mean({kept}, self.decay)
def choose(fast):
    return {choice}
"""
SUITE = """
import inspect
from hypothesis import strategies as st
from harness import Binding, Defaulted, Floats, Op, lookup

tensor = Floats((3, 4), grad=False)
steps = st.lists(st.sampled_from([tensor, tensor, "resume"]), min_size=4, max_size=9)
program = dict(start=st.just(tensor), steps=steps)

def running_mean(start, steps, decay):
    values = []
    for step in steps:
        start = start if isinstance(step, str) else decay * start + (1 - decay) * step
        values.append(start)
    return values

mean = Op(
    "mean",
    st.fixed_dictionaries(dict(program, decay=st.just(0.5))),
    running_mean,
    classes={
        "defaults": st.just(dict(start=tensor, steps=[tensor])),
        "defaults and a resume": st.just(dict(start=tensor, steps=[tensor, "resume"])),
        "no resume": st.just(dict(start=tensor, steps=[tensor] * 3, decay=0.5)),
    },
    dtypes=["float32"],
    program="steps",
    gradients=["steps"],
)
choice = Op("choice", st.builds(dict, fast=st.booleans()), lambda fast: "fused" if fast else "plain")
binding = Binding("toy")

@binding.op("mean")
def call_mean(start, steps, **options):
    state, values = lookup("toy.Mean")(start, **options), []
    for step in steps:
        if isinstance(step, str):
            state = state.resumed()
        else:
            state.update(step)
        values.append(state.value)
    return Defaulted(values, {"decay": inspect.signature(type(state)).parameters["decay"].default})

@binding.op("choice")
def call_choice(fast):
    return lookup("toy.choose")(fast)
"""
OLD = {"decay": 0.9, "gradient": "gradient", "kept": "self.value", "choice": "'fused' if fast else 'plain'"}
NEW = {"decay": 0.8, "gradient": "gradient", "kept": "self.value * 0", "choice": "'plain'"}
STRIDED = OLD | {"gradient": "gradient.as_strided((3, 4), (4, 1) if gradient.mT.is_contiguous() else gradient.stride())"}  # fmt: skip


@pytest.fixture(scope="module")
def folder(write, tmp_path_factory):
    sides = {"old": OLD, "new": NEW, "strided": STRIDED}
    files = {f"{name}/toy/__init__.py": PACKAGE.format(**parts) for name, parts in sides.items()}
    return write(tmp_path_factory.mktemp("stateful"), files | {"suite.py": SUITE})


@pytest.fixture(scope="module")
def compared(cli, folder):
    return cli("compare", folder / "old", folder / "new", "--suite", folder / "suite.py")


def test_a_program_shrinks_to_the_step_that_diverged(compared):
    (finding,) = compared.found(id="numerics.mean.forward.ordinary")
    assert (finding["status"], finding["case"]["args"]["steps"]) == ("regressed", ["resume"])
    (later,) = compared.found(id="numerics.mean.forward.defaults-and-a-resume")
    assert later["summary"].startswith("diverges at step 1")
    assert [cause["symbol"] for cause in finding["cause"]] == ["Mean.resumed"]


def test_a_changed_default_is_no_wrong_result(compared):
    (finding,) = compared.found(id="numerics.mean.forward.defaults")
    assert (finding["status"], finding["summary"]) == ("changed", "by default, `decay` is 0.8 (before: 0.9)")
    assert "WARNING mean" in compared.words


def test_a_default_that_no_caller_can_choose_back_is_a_regression(cli, folder, write):
    ignoring = PACKAGE.format(**OLD | {"decay": 0.8}).replace("start.clone(), decay", "start.clone(), 0.8")
    write(folder, {"ignoring/toy/__init__.py": ignoring})
    flags = ["--suite", folder / "suite.py", "--op", "mean", "--no-causes", "--cases", 1]
    done = cli("compare", folder / "old", folder / "ignoring", *flags)
    (finding,) = done.found(id="numerics.mean.forward.defaults")
    assert (finding["status"], "no option brings the old behaviour back" in finding["summary"]) == (
        "regressed",
        True,
    )


def test_text_is_compared_and_shown_as_text(compared):
    (finding,) = compared.found(id="numerics.choice.forward.ordinary")
    assert finding["summary"].startswith("gives 'plain', expected 'fused'")


def test_gradients_among_the_arguments_have_classes_of_their_own(cli, folder):
    done = cli("compare", folder / "old", folder / "strided", "--suite", folder / "suite.py", "--op", "mean")
    assert done.classes(status="regressed") == {"gradient transposed"}


def test_the_page_plots_each_step(cli, compared):
    page = cli("report", compared.folder, "--format", "html").out
    assert all(f'<polyline class="{line}"' in page for line in ("old", "new", "tolerance"))


@pytest.mark.parametrize("name", ["mean.forward.defaults-and-a-resume", "choice.forward.ordinary"])
def test_the_reproducer_tells_the_releases_apart(compared, folder, name):
    script = compared.folder / compared.found(id=f"numerics.{name}")[0]["reproducer"]
    old, new = (
        subprocess.run([sys.executable, script], env={"PYTHONPATH": folder / side}, capture_output=True, text=True)
        for side in ("old", "new")
    )  # fmt: skip
    assert (old.stdout, new.returncode) == ("passed\n", 1), old.stderr
    assert "AssertionError" in new.stderr


MANY = """
    from hypothesis import strategies as st
    from harness import Binding, Floats, Op, lookup

    def program(count):
        tensors = [Floats((2, 3), grad=False)] * count
        return {"params": tensors, "steps": [tensors] * 3}

    def oracle(params, steps):
        return [params := [p - g for p, g in zip(params, step, strict=True)] for step in steps]

    descend = Op("descend", st.integers(1, 2).map(program), oracle, dtypes=["float32"], program="steps")
    binding = Binding("toy")
    binding.op("descend")(lambda params, steps: lookup("toy.descend")(params, steps))
"""
DESCEND = """
def descend(params, steps):
    results = []
    for step in steps:
        params = [p - g if {condition} else p.clone() for n, (p, g) in enumerate(zip(params, step))]
        results.append(params)
    return results
"""


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["n < 64", "p.shape[1] <= 4096"])
def test_a_cap_on_the_tensors_or_on_their_size_is_passed(cli, write, tmp_path, condition):
    files = {
        "old/toy/__init__.py": DESCEND.format(condition=True),
        "new/toy/__init__.py": DESCEND.format(condition=condition),
        "suite.py": MANY,
    }
    flags = ["--suite=suite.py", "--only=numerics", "--cases=1", "--no-causes"]
    done = cli("gate", "old", "new", *flags, cwd=write(tmp_path, files))
    assert [each["input_class"] for each in done.found(status="regressed")] == ["sizes at a threshold"]
