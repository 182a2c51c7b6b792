"""The steps of action.yml, run as GitHub's runner runs them. Only pip is stood in for."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
PYTHON = f"""#!/bin/sh
if [ "$2" = pip ]; then printf '%s\\n' "$@" >>"$RUNNER_TEMP/pip"; else exec "{sys.executable}" "$@"; fi
"""


class Job:
    def __init__(self, folder, has_gpu=False, matrix=(0, 1), **inputs):
        self.folder = folder
        programs = {"python": PYTHON, "harness": f'#!/bin/sh\nexec "{sys.executable}" -P -m harness "$@"', "nvidia-smi": f"#!/bin/sh\nexit {int(not has_gpu)}"}  # fmt: skip
        (folder / "bin").mkdir(parents=True)
        for name, text in programs.items():
            (folder / "bin" / name).write_text(text)
            (folder / "bin" / name).chmod(0o755)
        self.context = {f"inputs.{name}": inputs.get(name, each["default"]) for name, each in ACTION["inputs"].items()}  # fmt: skip
        self.context |= {
            "strategy.job-index": matrix[0],
            "strategy.job-total": matrix[1],
            "runner.os": "Linux",
            "github.event.repository.default_branch": "main",
        }

    def expand(self, text):
        return re.sub(r"\$\{\{ (\S+) \}\}", lambda found: str(self.context[found[1]]), text)

    def start(self, name):
        (step,) = (step for step in ACTION["runs"]["steps"] if step.get("name", "").startswith(name))
        environment = os.environ | {name: self.expand(value) for name, value in step["env"].items()}
        environment |= {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}", "GITHUB_ACTION_PATH": str(ROOT), "GITHUB_JOB": "gate", "RUNNER_TEMP": str(self.folder)}  # fmt: skip
        environment |= {name: str(self.folder / name) for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        return subprocess.Popen(command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)  # fmt: skip

    def run(self, name):
        with self.start(name) as step:
            said = step.communicate()[0]
        return step.returncode, said

    def given_to(self, action, name):
        assert self.run("Name") == (0, "")
        for line in (self.folder / "GITHUB_OUTPUT").read_text().splitlines():
            key, _, value = line.partition("=")
            self.context[f"steps.names.outputs.{key}"] = value
        (step,) = (step for step in ACTION["runs"]["steps"] if step.get("uses", "").startswith(action))
        return self.expand(step["with"][name])

    def installed(self):
        assert self.run("Install") == (0, "")
        calls = (self.folder / "pip").read_text().split("-m\npip\ninstall\n--quiet\n")
        return [call.splitlines() for call in calls[1:]]


def test_the_cache_key_holds_no_comma_and_follows_the_toolchain(tmp_path):
    keys = {Job(tmp_path / str(n), toolchain=f"torch>=2.11,<2.{n}").given_to("actions/cache@", "key") for n in (13, 14)}  # fmt: skip
    assert len(keys) == 2 and all(re.fullmatch(r"[\w-]{1,512}", key) for key in keys)


def test_each_job_of_a_matrix_has_its_own_artifact(tmp_path):
    jobs = [Job(tmp_path / "a"), Job(tmp_path / "b", matrix=(0, 2)), Job(tmp_path / "c", matrix=(1, 2)), Job(tmp_path / "d", matrix=(1, 2), artifact="mine")]  # fmt: skip
    names = [job.given_to("actions/upload-artifact", "name") for job in jobs]
    assert names == ["kernel-harness-report", "kernel-harness-report-gate-0", "kernel-harness-report-gate-1", "mine"]  # fmt: skip


@pytest.mark.parametrize("has_gpu", [False, True])
def test_every_line_is_installed_and_only_a_gpu_gets_cuda(tmp_path, has_gpu):
    toolchain = "torch>=2.11,<2.14 \\\n'triton; os_name == \"posix\"'\n$(touch ran)\n"
    job = Job(tmp_path, has_gpu, toolchain=toolchain, requirements="-r 'my tests/needs.txt'")
    index = [] if has_gpu else ["--extra-index-url", "https://download.pytorch.org/whl/cpu"]
    wanted = [
        "torch>=2.11,<2.14",
        'triton; os_name == "posix"',
        "$(touch",
        "ran)",
    ]
    assert job.installed() == [[*index, *wanted, str(ROOT)], [*index, "-r", "my tests/needs.txt"]]
    assert not (tmp_path / "ran").exists()


def test_an_open_quote_is_explained(tmp_path):
    assert Job(tmp_path, arguments="-k 'a").run("Gate") == (2, "The input `arguments` cannot be split into words: No closing quotation.\n")  # fmt: skip


@pytest.mark.slow
def test_a_red_gate_fails_the_step_and_leaves_every_format(tmp_path, write):
    write(tmp_path, {"the old/p/__init__.py": "def f(): ...", "the new/p/__init__.py": ""})
    status, said = Job(tmp_path, arguments="'./the old'\n\"./the new\"\n--only api\n").run("Gate")
    assert (status, "\n::error file=p/__init__.py" in said) == (1, True), said
    assert "1 API break" in (tmp_path / "GITHUB_STEP_SUMMARY").read_text()
    assert sorted(path.name for path in (tmp_path / "kernel-harness").glob("[!.]*")) == ["junit.xml", "report.html", "report.json"]  # fmt: skip


@pytest.mark.slow
def test_a_push_fills_the_cache_with_the_gate_s_own_arguments(tmp_path, write, git):
    write(tmp_path, {"p/__init__.py": "", "checks/test_p.py": "def test_p(): ..."})
    for step in (["init"], ["add", "."], ["commit", "-m", "A commit"]):
        git(tmp_path, *step)
    status, said = Job(tmp_path, arguments="--base-policy --package p --pytest checks").run("Fill")
    assert (status, "The cache has the results of 1 test" in said) == (0, True), said


@pytest.mark.slow
def test_a_cancelled_job_leaves_a_partial_report(tmp_path, write):
    write(tmp_path, {"old/p/__init__.py": "", "new/p/__init__.py": "import time; time.sleep(999)"})
    with Job(tmp_path, arguments="./old ./new").start("Gate") as step:
        assert any(line.startswith("api: ") for line in step.stdout)
        step.send_signal(signal.SIGINT)
        step.communicate(timeout=60)
    report = json.loads((tmp_path / "kernel-harness/report.json").read_text())
    assert (step.returncode, report["unfinished"]) == (3, ["The run was interrupted."])
