import re
from pathlib import Path

import pytest
from packaging.version import Version

from harness.common.errors import UsageError
from harness.model.finding import Finding
from harness.model.report import Report, Run, Target
from harness.model.states import Kind, Status
from harness.project.config import Acceptance, Config, load_config
from harness.project.verdict import concluded

DOCUMENTED = re.search(
    r"```toml\n(.*?)```", (Path(__file__).parents[2] / "docs/gating.md").read_text(), re.DOTALL
)[1]


def load(folder, text, encoding="utf-8"):
    (folder / "pyproject.toml").write_bytes(text.encode(encoding))
    return load_config(folder / "pyproject.toml")


def test_the_documented_policy_reads_the_same_however_it_was_saved(tmp_path):
    config = load(tmp_path, DOCUMENTED)
    assert [config.thresholds_of(op)["device_time"] for op in ("add", "softmax")] == [0.03, 0.08]
    assert (config.workloads[0][1].dtype, config.accept[0].until) == ("float16", Version("2"))
    assert (
        load(tmp_path, DOCUMENTED.replace("\n", "\r\n").replace("fail_on", "Fail-On"), "utf-8-sig") == config
    )
    assert load(tmp_path, DOCUMENTED, "utf-16") == config


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("suits = []", "Did you mean suites"),
        ("suites = 'a.py'", "a list in brackets"),
        ("fail_on = ['numeric']", "Did you mean numerics"),
        ("thresholds = {time = 5}", 'such as "5%"'),
        ("accept = [{finding = 'x'}]", "needs `reason`"),
        ("fail_on = []\nFail-On = []", "two spellings"),
        ("package = ", "not valid TOML"),
    ],
)
def test_a_mistake_gets_advice(tmp_path, line, advice):
    with pytest.raises(UsageError, match=advice):
        load(tmp_path, f"[tool.harness]\n{line}")


@pytest.mark.parametrize(
    ("config", "verdict", "notice"),
    [
        (Config(), "regressed", ""),
        (Config(fail_on=("api",)), "clean", ""),
        (Config(accept=[Acceptance("numerics.add.*", "meant", Version("3"))]), "clean", ""),
        (Config(accept=[Acceptance("numerics.add.*", "meant", Version("2"))]), "regressed", "lapsed"),
        (Config(accept=[Acceptance("numerics.mul.*", "meant")]), "regressed", "matches no regression"),
    ],
)
def test_policy(config, verdict, notice):
    finding = Finding(
        "numerics.add.forward.ordinary",
        Kind.NUMERICS,
        "add",
        "forward",
        "ordinary",
        Status.REGRESSED,
        "",
        cases=1,
    )
    report = concluded(
        Report(1, "p", "incomplete", [finding], Target("p", "2", "2.0"), run=Run(ops=["add"])), config
    )
    assert (report.verdict, len(report.notices)) == (verdict, bool(notice))
    assert notice in "".join(report.notices)
