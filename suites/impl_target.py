"""Makes `impl`, our own implementation of every op, a target. Each family binds its own ops to it."""

from pathlib import Path

from harness import Binding

binding = Binding("impl", module="impl", on_host=True, folder=Path(__file__).resolve().parents[1])
