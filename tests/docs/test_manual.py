"""What the manual shows must work as written."""

import re
import shlex
from pathlib import Path

import pytest

from harness.cli.arguments import parser

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


@pytest.mark.parametrize(
    "name", ["blocksparse.md", "norms.md", "optimizers.md", "training.md", "sequences.md"]
)
def test_an_op_family_s_examples_run(name):
    blocks, scope = re.findall(r"```python\n(.*?)```", PAGES[name].read_text(), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, scope)


def test_every_command_in_the_manual_parses():
    text = "\n".join(page.read_text() for page in PAGES.values())
    found = re.findall(r"`harness ([a-z]+ [^`\n]*)`", text) + re.findall(
        r"^harness ([a-z]+ [^#\n]*)", text, re.MULTILINE
    )
    # Words in capitals and brackets stand for arguments, and a flag without targets is no whole command.
    commands = [c for c in found if not re.search(r"\b[A-Z]{1,}\b|\[|^\w+ --", c)]
    assert len(commands) > 10
    for command in commands:
        parser().parse_args(shlex.split(command))


def test_every_flag_is_in_the_manual():
    text = "\n".join(page.read_text() for page in PAGES.values())
    (commands,) = (action.choices for action in parser()._actions if isinstance(action.choices, dict))
    flags = {
        flag for command in commands.values() for flag in re.findall(r"--[a-z-]+", command.format_usage())
    }
    assert {flag for flag in flags if not re.search(rf"{flag}\b", text)} == set()


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", PAGES[name].read_text()):
        file = PAGES[name].parent / (target or name)
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert name == "README.md" or f"(docs/{name})" in PAGES["README.md"].read_text()
