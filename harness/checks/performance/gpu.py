"""Whether the GPU is fit for timing. Only ever reads its state."""

import subprocess

_THROTTLES = {0x04: "its power cap", 0x08: "a hardware slowdown", 0x60: "heat", 0x80: "its power brake"}
_IDLE_MEGABYTES = 1024


def _query(uuid: str, question: str) -> list[str]:
    command = ["nvidia-smi", f"--id={uuid}", question, "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=20, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def disturbances(uuid: str, own_processes: int) -> list[str]:
    state = _query(uuid, "--query-gpu=clocks_throttle_reasons.active,memory.used")
    try:
        reasons, megabytes = (int(value, 0) for value in state[0].split(","))
    except (IndexError, ValueError):
        return ["nvidia-smi did not say whether the GPU is throttled or shared."]
    found = [
        f"The GPU was throttled by {why} while timing." for bit, why in _THROTTLES.items() if reasons & bit
    ]
    # A container does not see other containers' processes, only the memory that they hold.
    hidden = not own_processes and megabytes > _IDLE_MEGABYTES
    if hidden or len(_query(uuid, "--query-compute-apps=pid")) > own_processes:
        found.append("Another process was using the GPU, so timings are less certain than they look.")
    return found
