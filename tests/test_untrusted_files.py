"""Archives, reports and configuration that are damaged, hostile, huge, or saved on Windows."""

import ast
import json
import re
import socket
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path
from urllib.parse import unquote

import msgspec
import pytest
from markdown_it import MarkdownIt

from harness.changes import files as source
from harness.common import files
from harness.common.errors import HarnessError, UsageError
from harness.model.finding import Cause, Finding
from harness.model.report import Report, Target
from harness.model.states import Kind, Status
from harness.report import annotations, markdown, store
from harness.targets import archives, trees
from harness.worker import messages, wire
from tests.support.local_index import install, sdist, tar, wheel

ROOT = Path(__file__).parents[1]
REPORT = ROOT / "tests/fixtures/report-format-1.json"


def zipped(path, name):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, "")
    return path


SCRIPT = {"toy-1.dist-info/entry_points.txt": "[console_scripts]\n../../../escaped = toy:main\n"}
ESCAPES = {
    "parent": lambda top: tar(top / "toy-1.tar.gz", [("../escaped", "")]),
    "absolute": lambda top: tar(top / "toy-1.tar.gz", [(f"{top}/escaped", "")]),
    "symbolic link": lambda top: tar(
        top / "toy-1.tar.gz", [("a", (tarfile.SYMTYPE, "..")), ("a/escaped", "")]
    ),
    "hard link": lambda top: tar(top / "toy-1.tar.gz", [("a", (tarfile.LNKTYPE, "../kept")), ("a", "lost")]),
    "zip": lambda top: zipped(top / "toy-1.zip", "../escaped"),
    "wheel": lambda top: wheel(top, "1", files={"../escaped": ""}),
    "wheel's script": lambda top: wheel(top, "1", files=SCRIPT),
}


@pytest.mark.parametrize("how", ESCAPES)
def test_an_archive_cannot_write_outside_its_folder(index, tmp_path, monkeypatch, how):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "kept").write_text("kept")
    with pytest.raises(HarnessError, match="cannot be unpacked"):
        install(ESCAPES[how](tmp_path))
    assert (list(tmp_path.rglob("escaped")), (tmp_path / "kept").read_text()) == ([], "kept")


def test_nor_can_an_sdist_from_an_index(index, tmp_path):
    """Some versions of pip would write through this link, had they the chance to unpack it."""
    sdist(index.folder, "1", {"a": (tarfile.SYMTYPE, str(tmp_path)), "a/escaped": ""})
    with pytest.raises(HarnessError) as caught:
        install("1")
    assert ((tmp_path / "escaped").exists(), "cannot be unpacked" in str(caught.value)) == (False, True)


def test_an_archive_that_is_cut_short_or_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 999)
    for path in (wheel(tmp_path, "1", "#" * 1000), tar(tmp_path / "toy-1.tar.gz", [("toy.py", "#" * 1000)])):
        with pytest.raises(HarnessError, match="the limit is"):
            install(path)
        path.write_bytes(path.read_bytes()[:40])
        with pytest.raises(HarnessError, match=r"cannot be unpacked.*Download or build it again"):
            install(path)


@pytest.mark.skipif(not hasattr(tarfile, "data_filter"), reason="before Python 3.11.4, links are refused")
def test_links_that_loop_or_lead_nowhere_are_left_out(tmp_path):
    links = [
        (f"toy/{name}", (tarfile.SYMTYPE, to)) for name, to in {"a": ".", "b": "..", "c": "gone"}.items()
    ]
    release = install(tar(tmp_path / "toy-1.tar.gz", [("toy/__init__.py", ""), *links]))
    assert list(release.files()) == ["toy/__init__.py"]


def test_a_pickle_from_a_worker_is_not_run(tmp_path):
    pickled = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(struct.pack("!Q", len(pickled)) + pickled)
        theirs.close()
        with pytest.raises(msgspec.DecodeError):
            wire.receive(ours, messages.Reply)
    assert not (tmp_path / "ran").exists()


def test_the_engine_names_nothing_that_unpickles():
    unpickling = re.compile(
        r"(pickle|marshal|shelve|dill|cloudpickle|multiprocessing|torch\.load|np\.load)\b"
    )
    # These name and join the processes that a user's script starts, and exchange nothing with them.
    harmless = {"current_process", "_exit_function"}
    for path in (ROOT / "harness").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and {alias.name for alias in node.names} <= harmless:
                continue
            name = getattr(node, "module", None) or (
                isinstance(node, ast.alias | ast.Attribute) and ast.unparse(node)
            )
            assert not (name and unpickling.match(name)), path


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda raw: b"", "is empty"),
        (lambda raw: raw[: len(raw) // 2], "cut short"),
        (lambda raw: raw.decode().encode("utf-16")[:1001], "cut short"),
        (lambda raw: b"\x80\x04\x95pickled", "not UTF-8"),
        (lambda raw: b'{"benchmarks": []}', "not a kernel-harness report"),
        (lambda raw: raw.replace(b'"schema": 1', b'"schema": 2'), "has format 2, and this version reads up to 1"),
        (lambda raw: raw.replace(b'"status": "same"', b'"status": "fine"', 1), "'fine' - at `$.findings[0].status`"),
        (lambda raw: raw.replace(b'"budget": null', b'"budget": NaN'), "it holds the number NaN"),
        (lambda raw: raw.replace(b'"seed": 0', b'"seed": ' + b"9" * 400), "it holds the number 999"),
    ],
)  # fmt: skip
def test_every_command_that_opens_a_report_explains_a_bad_one(cli, tmp_path, change, words):
    (path := tmp_path / "report.json").write_bytes(change(REPORT.read_bytes()))
    for command in (["report"], ["gate", "--report"], ["merge"], ["replay", "id", "impl", "--report"]):
        done = cli(*command, path)
        assert (done.status, words in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    "damage",
    [
        {"args": []},
        {"args": {"x": {"$system": "ls"}}},
        {"dtype": "load"},
        {"seed": "one"},
        {"op": 3},
        {"input_class": {"gradient": "sideways"}},
        {"input_class": {"values": "odd"}},
    ],
    ids=str,
)
def test_a_damaged_case_is_not_replayed(cli, tmp_path, damage):
    saved = json.loads(REPORT.read_text())
    finding = next(f for f in saved["findings"] if f["status"] == "regressed")
    finding["case"] |= damage
    (tmp_path / "report.json").write_text(json.dumps(saved))
    done = cli("replay", finding["id"], "impl", "--report", tmp_path)
    assert (done.status, "is damaged" in done.err) == (2, True), done.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_report_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    text = REPORT.read_text().replace("\n", "\r\n").replace('"schema": 1', '"schema": 1.0')
    (tmp_path / "report.json").write_bytes(text.encode(encoding))
    assert store.to_json(store.load(tmp_path / "report.json")) == store.to_json(store.load(REPORT))


@pytest.mark.parametrize(
    ("read", "content", "words"),
    [
        (files.read_json, files.MAX_BYTES + 1, "over the limit of 256 MB"),
        (files.read_toml, files.MAX_TOML_BYTES + 1, "over the limit of 1 MB"),
        (files.read_json, "[" * 101 + "]" * 101, "limit of 100 levels"),
        (files.read_json, '{"a":' * 1_000_000, "limit of 100 levels"),
        (files.read_toml, "a = " + "[" * 500_000, "limit of 100 levels"),
        (files.read_toml, "a." * 500_000 + "a = 1", "limit of 100 levels"),
        (files.read_toml, "[" + "a." * 500_000 + "a]", "limit of 100 levels"),
    ],
    ids=[
        "large JSON",
        "large TOML",
        "deep JSON",
        "very deep JSON",
        "deep TOML",
        "long key",
        "long table name",
    ],
)
def test_past_a_limit_a_file_is_refused_quickly(tmp_path, read, content, words):
    with (tmp_path / "file").open("w") as file:
        file.truncate(content) if isinstance(content, int) else file.write(content)
    began = time.process_time()
    with pytest.raises(UsageError, match=words):
        read(tmp_path / "file")
    assert time.process_time() - began < 2


def test_the_documented_limits_are_the_real_ones():
    stated = re.findall(r"^\|[^|]+\| ([\d,]+ \w+) \|", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    assert stated == [
        f"{files.MAX_BYTES >> 20} MB",
        f"{files.MAX_TOML_BYTES >> 20} MB",
        f"{files.MAX_DEPTH} levels",
        f"{trees.MAX_FILES:,} files",
        f"{archives.MAX_UNPACKED_BYTES >> 30} GB",
        f"{source.MAX_PARSED_BYTES >> 20} MB",
        f"{source.MAX_SYNTAX_DEPTH} levels",
        f"{markdown.MAX_BYTES:,} bytes",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "# a ![b](https://example.com/c.png) <img src=d> &amp; <!--",
        "1. **a** _b_ ~~c~~ `d` $e$ | f |",
        "- www.example.com a@example.com @team #1 \\",
        "---",
        "a,line=1::b%0A\r::warning::c",
    ],
)
def test_text_from_a_package_is_shown_as_it_was_written(text):
    cause = Cause(text, "f", 3, "+ ```\n+ ````\n+ <b>", proven=True)
    finding = Finding("id", Kind.NUMERICS, "op", "forward", "ordinary", Status.REGRESSED, text, [cause])
    report, shown = Report(1, "p", "regressed", [finding], Target("p", "1")), text.replace("\r", "\\r")

    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown.render(report))
    lines = [[(part.type, part.content.replace("\u2060", "")) for part in b.children or ()] for b in blocks]
    assert [("text", f"op: forward, on ordinary inputs: {shown}")] in lines
    assert ("code_inline", f"{shown}:3") in [part for line in lines for part in line]
    assert [block.content for block in blocks if block.type == "fence"] == [f"{cause.diff}\n"]
    assert not re.search(r"@\w|#\d|://|www\.", markdown.render(report).replace(f"{shown}:3", ""))

    properties, message = re.fullmatch(r"::error (.*?)::(.*)\n", annotations.render(report)).groups()
    file, line, _ = (unquote(part) for part in properties.split(","))
    assert (file, line, unquote(message).splitlines()[1].endswith(shown)) == (f"file={shown}", "line=3", True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory")
def test_a_damaged_file_is_read_or_refused_by_every_reader():
    said = subprocess.check_output([sys.executable, "-m", "tests.fuzzing", "--rounds", "100"], cwd=ROOT)
    for name, counts in json.loads(said).items():
        assert (name, counts["failures"], min(counts["taken"], counts["refused"]) > 0) == (name, {}, True)
