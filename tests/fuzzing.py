"""Feeds one of our readers seeded, damaged copies of a good file, under a cap on memory and on each input's time.

    python -m tests.fuzzing [--rounds N] [--seed N]

A reader must take the copy or refuse it with its own error, and leave the file as it was.
"""

import argparse
import copy
import io
import json
import random
import re
import resource
import shutil
import signal
import tempfile
import traceback
import zlib
from pathlib import Path

import msgspec
from rich.console import Console

from harness.changes.cpp.outline import outline_of
from harness.common.errors import HarnessError, UsageError
from harness.device.ptx import lowering, syntax
from harness.device.triton import ir
from harness.judge import divergence
from harness.judge.traces import Traces
from harness.project import config
from harness.project.verdict import concluded
from harness.recording import file
from harness.recording.ops import with_recording
from harness.report import annotations, html, junit, markdown, store, terminal
from harness.report.history import chart, record, table
from harness.suite.loading import Suites

FIXTURES = Path(__file__).parent / "fixtures"
MOST_SECONDS = 10
MOST_MORE_BYTES = 2**30
ODD = [
    None,
    True,
    0,
    -1,
    2**63 - 1,
    1e308,
    0.5,
    "",
    "x" * 5000,
    "\x00\n::",
    "../..",
    [],
    [[]],
    [0],
    {},
    {"": {}},
]
ODD_TEXT = ["", "-1", "9" * 12, "9" * 5000, '"', "[", "{", "}", "(", "\n", "\x00", "true", "nan", "[]", "%0:99999999999 = "]  # fmt: skip


def with_bytes_damaged(data, chance):
    at = chance.randrange(len(data))
    return chance.choice([data[:at], data[:at] + chance.randbytes(1) + data[at + 1 :], data[:at] + data[at + chance.randrange(40) :]])  # fmt: skip


def with_a_word_changed(text, chance):
    words = re.findall(r'\n|"[^"\n]*"|[\w.%#]+|.', text)
    words[chance.randrange(len(words))] = chance.choice([chance.choice(words), chance.choice(ODD_TEXT)])
    return "".join(words)


def with_a_value_changed(document, chance):
    document = copy.deepcopy(document)
    places = []
    waiting = [document]
    while waiting:
        holder = waiting.pop()
        for key in list(holder) if isinstance(holder, dict) else range(min(len(holder), 3)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                waiting.append(holder[key])
    holder, key = chance.choice(places)
    other, other_key = chance.choice(places)
    alike = [each for each in ODD if type(each) is type(holder[key])] or ODD
    if chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(
            chance.choice([chance.choice(ODD), chance.choice(alike), other[other_key]])
        )
    return document


def damaged_json(data, chance):
    if chance.random() < 0.1:
        return with_bytes_damaged(data, chance)
    return json.dumps(with_a_value_changed(json.loads(data), chance)).encode()


def damaged_text(data, chance):
    return with_bytes_damaged(data, chance) if chance.random() < 0.2 else with_a_word_changed(data.decode(), chance).encode()  # fmt: skip


def damaged_recording(data, chance):
    """With a right checksum, which would else stop nearly all."""
    header, _, body = data.partition(b"\n")
    document = msgspec.msgpack.decode(body[4:])
    if chance.random() < 0.5:
        call = chance.choice(document["calls"])
        call["args"] = json.dumps(with_a_value_changed(json.loads(call["args"]), chance))
    else:
        document = with_a_value_changed(document, chance)
    body = msgspec.msgpack.encode(document)
    body = with_bytes_damaged(body, chance) if chance.random() < 0.1 else body
    return header + b"\n" + zlib.crc32(body).to_bytes(4) + body


def damaged_trace(data, chance):
    if chance.random() < 0.3:
        return with_bytes_damaged(data, chance)
    events, file = [], io.BytesIO(data)
    while header := file.read(4):
        events.append(msgspec.msgpack.decode(file.read(int.from_bytes(header))))
    at = chance.randrange(len(events))
    events[at] = with_a_value_changed(events[at], chance)
    return b"".join(len(each).to_bytes(4) + each for each in map(msgspec.msgpack.encode, events))


def read_trace(path):
    """As each of the runs that a comparison reads."""
    good = path.parent / "good"
    good.mkdir(exist_ok=True)
    shutil.copy(FIXTURES / path.name, good)
    for place in range(4):
        old, new, repeat, perturbed = (path.parent if each == place else good for each in range(4))
        divergence.compare(Traces(old, new, repeat, [(perturbed, 1.0)]))


def read_report(path):
    report = concluded(store.load(path), config.Config())
    assert store.load(store.save(report, path.parent / "again")) == report
    for everything in (False, True):
        terminal.render(report, Console(file=io.StringIO()), Path(), everything)
    for renderer in (annotations, html, junit, markdown):
        renderer.render(report).encode()


def read_history(path):
    history = record.load(path)
    table.render(history, Console(file=io.StringIO()), True)
    chart.render(history, chart.PAGE).encode()


def read_recording(path):
    with_recording(Suites((), {}, ()), file.load(path), ["toy"])


def read_ir(path):
    ir.parse(path.read_text(errors="replace"), lambda file, line: (0, line))


def read_ptx(path):
    module = syntax.Module(path.read_text(errors="replace"))
    for function in module.functions.values():
        lowering.lower(module, function, lambda variable: 0)


def read_cpp(path):
    outline = outline_of(path)
    outline.symbol_at(1)
    if not outline.is_whole:
        raise UsageError(f"{path.name} would be unchecked as a whole")


READERS = {
    "report": (FIXTURES / "report-format-1.json", damaged_json, read_report),
    "history": (FIXTURES / "project-0.1.0/history.json", damaged_json, read_history),
    "recording": (FIXTURES / "toy-format-1.calls", damaged_recording, read_recording),
    "configuration": (FIXTURES / "project-0.1.0/pyproject.toml", damaged_text, config.load_config),
    "trace": (FIXTURES / "main.trace", damaged_trace, read_trace),
    "IR": (FIXTURES / "row-sums.mlir", damaged_text, read_ir),
    "PTX": (FIXTURES / "row-sums.ptx", damaged_text, read_ptx),
    "C++": (FIXTURES / "row-sums.cu", damaged_text, read_cpp),
}


def fuzz(name, rounds, seed, folder):
    """How many copies it took and refused, and what else happened."""
    good, damage, read = READERS[name]
    read(path := copy_of(good.read_bytes(), folder / good.name))
    counts = {"taken": 0, "refused": 0, "failures": {}}
    for number in range(rounds):
        data = damage(good.read_bytes(), random.Random(f"{seed} {name} {number}"))
        copy_of(data, path)
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        try:
            read(path)
            counts["taken"] += 1
        except (HarnessError, ir.UnreadableIR, syntax.Unreadable) as error:
            assert name in ("IR", "PTX") or path.name in str(error)
            counts["refused"] += 1
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            counts["failures"][f"{Path(place.filename).name}:{place.lineno}"] = (
                f"round {number}: {error!r:.200}"
            )
        signal.setitimer(signal.ITIMER_PROF, 0)
        assert path.read_bytes() == data
    return counts


def copy_of(data, path):
    path.write_bytes(data)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MOST_MORE_BYTES, mapped + MOST_MORE_BYTES))
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        print(
            json.dumps(
                {name: fuzz(name, options.rounds, options.seed, Path(folder)) for name in READERS}, indent=1
            )
        )


if __name__ == "__main__":
    main()
