"""Puts a recorder on the release that a worker holds."""

import os
import sys
from pathlib import Path

import torch

from harness.recording.interception import intercept
from harness.recording.journal import Journal
from harness.recording.recorder import Recorder
from harness.worker.messages import RecordTo


def start_recorder(module: str, record: RecordTo | None) -> Recorder:
    """The process cannot be used for anything else afterwards."""
    sys.dont_write_bytecode = True  # A gate leaves the user's checkout as it was.
    # Dynamo would trace the recorder. What is compiled later reads the first, and what is compiled already
    # obeys the second.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("force_eager")
    recorder = Recorder(
        module, Journal(Path(record.journal)) if record else None, record.first_number if record else 0
    )
    intercept(module, recorder)
    return recorder
