"""The seed alone decides what is drawn. That rests on a private function of Hypothesis."""

import subprocess
import sys

PROGRAM = """
import sys
from hypothesis import strategies as st
from harness.cases import drawing

if sys.argv[1] == "unpatched":
    drawing._make_repeatable = lambda: None
for name in ("nothing", "constants"):
    __import__(name)
    print(drawing.draw.__wrapped__(st.integers(0, 10**9), 0, 300))
"""


def test_imported_constants_change_the_draws_unless_they_are_switched_off(write, tmp_path):
    write(
        tmp_path, {"nothing.py": "", "constants.py": "LIMITS = (123456, 7654321, 99999)", "main.py": PROGRAM}
    )

    def is_repeated(how):
        done = subprocess.run(
            [sys.executable, "main.py", how], cwd=tmp_path, capture_output=True, text=True, check=True
        )
        before, after = done.stdout.splitlines()
        return before == after

    assert is_repeated("patched")
    assert not is_repeated("unpatched")
