"""Edits that running the code here cannot judge, however often their lines run."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from harness.changes.diff import Diff, Edit
from harness.changes.package import RECEIVERS, PackageSource, Referent
from harness.changes.statements import Statement, last_name

_WAITS = {
    "wait_stream", "wait_event", "record_event", "record_stream", "synchronize", "debug_barrier", "gdc_wait",
}  # fmt: skip
"""Calls that order work. The emulator sees only some of what losing one can do."""
_COMMON_WAITS = {"wait", "record", "barrier"}
"""Other objects have methods of these names too, so they count only in a module with such words as these."""
_CONCURRENT_WORDS = re.compile(r"stream|event|^dist|async|handle|future|^work|^tl$", re.IGNORECASE)
_CONCURRENCY = {"stream", "Stream", "set_stream", "StreamContext", "gdc_launch_dependents"}
_CONCURRENT_OPTIONS = {"non_blocking", "async_op", "launch_pdl", "stream"}
_ATOMIC_OPTIONS = {"scope", "sem"}
_DEVICE_GUARDS = re.compile(
    r"(cuda|accelerator)\.(device|device_of|device_index|set_device|set_device_index)$"
)
_PLATFORM = re.compile(
    r"(\b|_)(hip|rocm|amd|cdna\d?|xpu|npu|mps|capability|arch|sm_?\d+|ampere|hopper|blackwell|device_name)(\b|_)",
    re.IGNORECASE,
)


def changes_ordering(diff: Diff, edit: Edit) -> bool:
    """Whether it loses a wait or a device guard, starts more work at once, or moves code across a wait."""
    if not edit.before or not edit.after:
        return False  # New code has no earlier order to keep, and code that is gone has no order at all.
    lost = Counter(each for statement in edit.removed for each in _waits(diff.old, statement))
    gained = Counter(each for statement in edit.added for each in _waits(diff.new, statement))
    before, after = (
        Counter(each for s in side for each in _concurrency(s)) for side in (edit.removed, edit.added)
    )
    if lost - gained or after - before:
        return True
    moved = {each.code for each in edit.added} & {each.code for each in edit.removed}
    if not moved:
        return False
    if any(each.code in moved and any(_waits(diff.new, each)) for each in edit.added):
        return True
    return _among_waits(diff.old, edit.before, moved) != _among_waits(diff.new, edit.after, moved)


def _among_waits(
    package: PackageSource, statements: Sequence[Statement], codes: set[str]
) -> set[tuple[str, int]]:
    """Each of these statements, with the number of waits before it."""
    found = set()
    count = 0
    for statement in statements:
        if statement.code in codes:
            found.add((statement.code, count))
        count += any(_waits(package, statement))
    return found


def _waits(package: PackageSource, statement: Statement) -> Iterator[str]:
    """Its own, those of a helper that it calls for its effect, and its condition if that guards a wait."""
    for call in (node for node in statement.nodes if isinstance(node, ast.Call)):
        if _is_wait(package, statement.file, call) or _DEVICE_GUARDS.search(ast.unparse(call.func)):
            yield ast.unparse(call)
        yield from (ast.unparse(each) for each in call.keywords if each.arg == "volatile" and _is_on(each))
    node = statement.node
    if isinstance(node, ast.If):
        arms = (each.value for each in (*node.body, *node.orelse) if isinstance(each, ast.Expr))
        if any(_is_wait(package, statement.file, each) for each in arms):
            yield ast.unparse(node.test)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        for inner in _body_of(package, statement, node.value.func):
            yield from (ast.unparse(each) for each in inner.nodes if _is_wait(package, inner.file, each))


def _body_of(package: PackageSource, statement: Statement, function: ast.expr) -> Sequence[Statement]:
    """Empty unless it names one of the package's functions, or a method of the statement's own class."""
    referent = package.evaluate(statement, function)
    if isinstance(function, ast.Attribute) and ast.unparse(function.value) in RECEIVERS:
        referent = Referent(statement.file, f"{statement.symbol.rpartition('.')[0]}.{function.attr}")
    module = package.module(referent.file) if referent else None
    return module.by_symbol.get(referent.name, ()) if module and referent else ()


def _is_wait(package: PackageSource, file: str, node: ast.AST) -> bool:
    name = last_name(node) if isinstance(node, ast.Call) else ""
    module = package.module(file)
    if name in _COMMON_WAITS and module:
        return any(map(_CONCURRENT_WORDS.search, module.mentions))
    return name in _WAITS


def _is_on(option: ast.keyword) -> bool:
    return bool(getattr(option.value, "value", True))


def _concurrency(statement: Statement) -> Iterator[str]:
    for call in (node for node in statement.nodes if isinstance(node, ast.Call)):
        name = last_name(call)
        if name in _CONCURRENCY:
            yield name
        options = _ATOMIC_OPTIONS if name.startswith("atomic_") else _CONCURRENT_OPTIONS
        yield from (ast.unparse(each) for each in call.keywords if each.arg in options and _is_on(each))


def loses_platform_branch(edit: Edit) -> bool:
    """Whether it drops a test for the card or the vendor, so that another machine now runs other code."""
    before, after = (sum(map(_platform_tests, side)) for side in (edit.removed, edit.added))
    return bool(edit.after) and after < before


def _platform_tests(statement: Statement) -> int:
    tests = [node.test for node in (statement.node, *statement.nodes) if isinstance(node, ast.If | ast.IfExp)]
    return sum(bool(_PLATFORM.search(ast.unparse(test))) for test in tests)


def loses_padding(edit: Edit) -> bool:
    """Whether a block pointer's load no longer says what lies outside it. Cards only happen to give 0."""
    before, after = (sum(map(_unpadded_loads, side)) for side in (edit.removed, edit.added))
    return after > before and any("padding_option" in each.code for each in edit.removed)


def _unpadded_loads(statement: Statement) -> int:
    loads = (node for node in statement.nodes if isinstance(node, ast.Call) and last_name(node) == "load")
    given = [{each.arg for each in load.keywords if _is_on(each)} for load in loads]
    return sum("boundary_check" in each and "padding_option" not in each for each in given)
