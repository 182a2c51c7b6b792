import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

from harness.model.finding import Cause, Evidence, Finding
from harness.model.report import Report, Target
from harness.model.states import State, Status
from harness.report import annotations, digest, html, markdown, store
from harness.report.formatting import where
from harness.report.short_names import shortener

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "reports/example"
HOSTILE = "<script>document.title='ran'</script> [bold red]x[/] [a](http://example.com) `` @me \x1b[2J\x00\n::error::x ]]>"


@pytest.fixture
def hostile(tmp_path):
    cause, evidence = (
        Cause(HOSTILE, HOSTILE, 3, f"+{HOSTILE}\n```\n<b>", True),
        Evidence(State.WRONG, HOSTILE, HOSTILE, 1, 0, [[1]]),
    )
    finding = Finding(
        HOSTILE,
        "numerics",
        HOSTILE,
        "forward",
        HOSTILE,
        Status.REGRESSED,
        HOSTILE,
        [cause],
        1,
        {},
        HOSTILE,
        new=evidence,
    )
    target = Target(HOSTILE, HOSTILE, shims=[HOSTILE])
    return store.save(Report(1, HOSTILE, "regressed", [finding], target, target, notices=[HOSTILE]), tmp_path)


def test_the_example_matches_the_published_schema_and_survives_a_round_trip(tmp_path):
    schema = json.loads((ROOT / "docs/report.schema.json").read_text())
    assert schema == store.json_schema()
    jsonschema.validate(json.loads((EXAMPLE / "report.json").read_text()), schema)
    report = store.load(EXAMPLE / "report.json")
    assert store.load(store.save(report, tmp_path)) == report


def test_the_readme_shows_the_example(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    shown = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = cli("report", "reports/example", cwd=ROOT).out.splitlines()
    assert [line for line in shown.splitlines() if line not in printed and line != "..."] == []


def test_reading_imports_no_torch_and_pipes_plain_text_at_80_columns():
    code = "import sys, harness.cli; harness.cli.main(['report', 'reports/example']); assert 'torch' not in sys.modules"
    environment = {"PATH": os.environ["PATH"], "COLUMNS": "80"}
    out = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    ).stdout
    assert out.startswith("FAILED  blksprs 1.10.1 -> 1.10.2: 3 ops regressed\n        Checked on NVIDIA")
    assert [
        line for line in out.splitlines() if "\x1b" in line or (len(line) > 80 and "reproduce:" not in line)
    ] == []


def test_a_saved_report_can_be_gated(cli):
    assert cli("gate", "--report", EXAMPLE).status == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"schema": 1, "pack', "cut short"),
        ("[]", "not a kernel-harness report"),
        ('{"schema": 99}', "Upgrade"),
        ('{"schema": 1, "package": 3}', "damaged"),
        ("[" * 200_000, "nested"),
    ],
    ids=["truncated", "foreign", "newer", "damaged", "deep"],
)
def test_a_bad_report_is_explained(cli, tmp_path, content, words):
    (tmp_path / "report.json").write_text(content)
    done = cli("report", tmp_path)
    assert (done.status, words in done.err) == (2, True)


def test_text_stays_text(cli, hostile):
    out = {
        name: cli("report", hostile, "--all", "--format", name).out
        for name in ("terminal", "markdown", "junit", "html", "annotations")
    }
    assert [name for name, text in out.items() if re.search("[\x00\x1b]", text)] == []
    assert "[bold red]x[/]" in " ".join(out["terminal"].split())
    tags = set(re.findall(r"<(\w+)", MarkdownIt().render(out["markdown"])))
    outside_code = re.sub(r"(?s)<code.*?</code>", "", MarkdownIt().render(out["markdown"]))
    assert (tags, "@me" in outside_code) == (
        {"h3", "ul", "li", "strong", "pre", "code", "p", "sub"},
        False,
    )
    assert "<script>" in ElementTree.fromstring(out["junit"].encode()).find(".//failure").get("message")
    assert len(out["annotations"].splitlines()) == 1


def test_a_cause_stands_once_with_its_diff_and_all_that_it_broke(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    out = {
        name: cli("report", EXAMPLE, "--format", name).out for name in ("terminal", "markdown", "annotations")
    }
    assert [text.count("utils/tools.py:24") for text in out.values()] == [1, 1, 1]
    assert (out["terminal"].count("REGRESSED"), out["annotations"].count("::error")) == (1, 1)
    assert "- return x.view(x.shape).stride()" in out["terminal"]
    assert all(f"{op}: " in text for op in ("repeat, repeat_interleave", "stride") for text in (out["terminal"], out["annotations"]))  # fmt: skip
    assert (out["terminal"].count("OLD BUG"), len(out["terminal"].splitlines()) < 40) == (1, True)
    assert cli("report", EXAMPLE, "--all").out.count("OLD BUG") > 7


def test_what_was_not_checked_is_named_by_its_pass_or_as_performance(cli):
    short, whole = (" ".join(cli("report", EXAMPLE, *flags).out.split()) for flags in ([], ["--all"]))
    assert re.search(r"NOT CHECKED performance of \d+ ops, on some workloads: ", short)
    assert "NOT CHECKED backward of adapt_layout, exp, softmax, with " in short
    assert "performance of matmul, on the workload large, bfloat16: " in whole
    assert "row_wise_sum, with gradients: " in whole


@pytest.mark.parametrize(
    ("classes", "words"),
    [
        (["rank 1", "rank 4"], "with rank 1 or 4"),
        (["input sliced"], "with input sliced"),
        (["at train.py:7"], "at train.py:7"),
        (["as recorded"], "as recorded"),
        (["ordinary", "ties", "zeros"], "on ordinary inputs and 2 other kinds"),
        ([""], ""),
    ],
)
def test_kinds_of_input_read_as_a_phrase(classes, words):
    assert where(classes, 2) == words


def test_annotations_count_the_regressions_that_github_would_not_show(monkeypatch):
    report = store.load(EXAMPLE / "report.json")
    (regression,) = (entry for entry in digest.entries(report) if entry.tone == "bad")
    monkeypatch.setattr(digest, "entries", lambda _: [regression] * 14)
    errors = [line for line in annotations.render(report).splitlines() if line.startswith("::error")]
    assert (len(errors), errors[-1].endswith("::5 more are in the job's summary.")) == (10, True)


def test_in_markdown_cases_paths_and_commands_can_be_copied(hostile):
    def spans(report):
        tokens = MarkdownIt().parse(markdown.render(store.load(report)))
        return [
            child.content for token in tokens for child in token.children or () if child.type == "code_inline"
        ]

    place, case, command = spans(EXAMPLE / "report.json")[:3]
    assert (place, case[:18]) == ("blksprs/utils/tools.py:24", "repeat(x=float32[1")
    assert (EXAMPLE / command.removeprefix("python ")).is_file()
    assert "[a](http://example.com) `` @me" in spans(hostile)[0]


def test_markdown_fits_a_comment():
    report = store.load(EXAMPLE / "report.json")
    many = dataclasses.replace(report, notices=[f"{number} {'é' * 500}" for number in range(500)])
    assert 50_000 < len(markdown.render(many).encode()) <= markdown.MAX_BYTES


def in_browser(tmp_path, page, script, width=340):
    """What `script` returns in a real browser. By default the page is as wide as a phone."""
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    probe = f"<script>document.body.style.width = '{width}px'; document.body.textContent = JSON.stringify((() => {{ {script} }})())</script>"
    (tmp_path / "page.html").write_text(page.replace("</body>", f"{probe}</body>"))
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    flags = [
        "--headless",
        *quiet.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--window-size={width + 160},800",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    dom = subprocess.run(
        [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    ).stdout
    return json.loads(re.search(r"<body[^>]*>(.*)</body>", dom, re.DOTALL)[1])


@pytest.mark.parametrize("width", [340, 1080], ids=["phone", "laptop"])
def test_the_page_filters_explains_and_fits(tmp_path, width):
    script = """
        const filter = document.getElementById("filter");
        filter.value = "interleave";
        filter.dispatchEvent(new Event("input", {bubbles: true}));
        document.querySelector("tr:not([hidden]) button.regressed").click();
        return {
            rows: [...document.querySelectorAll("tbody tr:not([hidden]) th")].map(row => row.textContent),
            chosen: document.getElementById("chosen").textContent.includes("regressed"),
            drawn: [".heat rect", ".timing line", "pre .added"].map(part => !!document.querySelector(part)),
            scrolls: document.body.scrollWidth - document.body.clientWidth,
        };
    """
    assert in_browser(tmp_path, html.render(store.load(EXAMPLE / "report.json")), script, width) == {
        "rows": ["repeat_interleave forward", "repeat_interleave backward"],
        "chosen": True,
        "drawn": [True] * 3,
        "scrolls": 0,
    }


def test_the_page_runs_nothing_from_a_report(tmp_path, hostile):
    script = "return [document.title == 'ran', document.scripts.length]"
    assert in_browser(tmp_path, html.render(store.load(hostile)), script) == [False, 2]


def test_the_page_s_matrix_opens_with_the_ops_that_regressed(cli):
    matrix = cli("report", EXAMPLE, "--format", "html").out.partition("Ops by kind of input")[2]
    places = [matrix.index(f">{op}") for op in ("repeat", "stride", "matmul")]
    assert places == sorted(places)


def test_a_long_path_is_shortened_only_while_it_names_one_op():
    module = "kernels.transformers.layers"
    ops = [f"{module}.fused.Norm", f"{module}.fused.Norm.reset", f"{module}.fused.gelu", f"{module}.plain.gelu", "toy.add"]  # fmt: skip
    report = store.load(EXAMPLE / "report.json")
    shorten = shortener(dataclasses.replace(report, run=dataclasses.replace(report.run, ops=ops)))
    assert shorten(", ".join(ops)) == ", ".join(["Norm", "Norm.reset", *ops[2:]])
