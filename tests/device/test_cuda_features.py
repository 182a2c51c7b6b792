import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.extended
def test_cub_cublas_and_the_runtime_work_without_a_false_alarm():
    command = [sys.executable, "-m", "harness", "run", Path(__file__).with_name("cuda_features.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "thread 3 says hello 2.5\n"), done.stderr
