"""Mechanical edits of Python and Triton source: faults, and rewrites that change no result."""

import ast
import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

Rewrites = Iterator[tuple[ast.expr | ast.stmt, str]]
_STRIDE = re.compile(r".*(_s|stride.*|_block|_row|_column|_batch)$")
_MASK_PLACE = {"tl.load": 1, "tl.store": 2, "tl.atomic_add": 2}
_EMPTY = {"zeros": "empty", "zeros_like": "empty_like", "new_zeros": "new_empty"}
_NARROWER = {"tl.float32": "tl.float16", "torch.float32": "torch.float16"}
_LOOSER = {ast.Lt: ast.LtE, ast.GtE: ast.Gt, ast.LtE: ast.Lt, ast.Gt: ast.GtE}
_CAPS = (512, 1024, 2048)
_MIRRORED = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.GtE, ast.GtE: ast.LtE, ast.Eq: ast.Eq}


@dataclass(frozen=True)
class Edit:
    kind: str
    file: str
    symbol: str
    start: tuple[int, int]
    end: tuple[int, int]
    before: str
    after: str

    def __str__(self) -> str:
        before, after = (" ".join(text.split())[:70] for text in (self.before, self.after))
        return f"{self.file}:{self.start[0]} {self.symbol}: `{before}` -> `{after}`"

    @property
    def label_key(self) -> str:
        """Without the line, which moves when the code above it changes."""
        return str(self).replace(f":{self.start[0]} ", " ", 1)

    def touches(self, other: "Edit") -> bool:
        """Whether a diff would show the two as one hunk."""
        return (
            self.file == other.file
            and self.start[0] <= other.end[0] + 1
            and other.start[0] <= self.end[0] + 1
        )


@dataclass(frozen=True)
class Function:
    file: str
    symbol: str
    node: ast.FunctionDef
    source: str

    @property
    def is_kernel(self) -> bool:
        return any("jit" in ast.unparse(decorator) for decorator in self.node.decorator_list)

    def nodes(self) -> Iterator[ast.AST]:
        return (inner for statement in self.node.body for inner in ast.walk(statement))

    def calls(self) -> Iterator[tuple[str, ast.Call]]:
        return ((ast.unparse(node.func), node) for node in self.nodes() if isinstance(node, ast.Call))

    def edits(self, kinds: dict[str, Callable[["Function"], Rewrites]]) -> Iterator[Edit]:
        for kind, rewrite in kinds.items():
            for node, text in rewrite(self):
                ends = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
                yield Edit(kind, self.file, self.symbol, *ends, ast.unparse(node), text)


def functions(root: Path, file: str) -> Iterator[Function]:
    source = (root / file).read_text(encoding="utf-8")
    for node in ast.parse(source).body:
        owner, members = (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        yield from (
            Function(file, owner + m.name, m, source) for m in members if isinstance(m, ast.FunctionDef)
        )


def apply(edits: Sequence[Edit], root: Path) -> None:
    """Every line keeps its number."""
    for edit in edits:
        lines = (root / edit.file).read_bytes().splitlines(keepends=True)
        (first, start), (last, end) = edit.start, edit.end
        joined = lines[first - 1][:start] + edit.after.encode() + lines[last - 1][end:]
        lines[first - 1 : last] = [joined, *[b"\n"] * (last - first)]
        (root / edit.file).write_bytes(b"".join(lines))


def _text(node: ast.AST) -> str:
    return (
        ast.unparse(node)
        if isinstance(node, ast.Name | ast.Call | ast.Attribute)
        else f"({ast.unparse(node)})"
    )


def _with(node: ast.AST, **fields: object) -> str:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return ast.unparse(changed)


def _renamed(call: ast.Call, name: str) -> str:
    assert isinstance(call.func, ast.Attribute)
    return _with(call, func=ast.Attribute(call.func.value, name))


def wrong_stride(function: Function) -> Rewrites:
    names = [p.arg for p in function.node.args.args if _STRIDE.match(p.arg)] if function.is_kernel else []
    for node in function.nodes():
        if isinstance(node, ast.Name) and node.id in names:
            yield node, names[names.index(node.id) - 1] if len(names) > 1 else "1"
            yield node, "1"
    for name, call in function.calls():
        if name.endswith(".contiguous") and isinstance(call.func, ast.Attribute):
            yield call, _text(call.func.value)


def missing_mask(function: Function) -> Rewrites:
    for name, call in function.calls():
        kept = [keyword for keyword in call.keywords if keyword.arg not in ("mask", "other")]
        if name in _MASK_PLACE and (len(call.args) > _MASK_PLACE[name] or kept != call.keywords):
            yield call, _with(call, args=call.args[: _MASK_PLACE[name]], keywords=kept)
        elif name == "tl.where":
            yield call, _text(call.args[1])


def dropped_initialisation(function: Function) -> Rewrites:
    for name, call in function.calls():
        if (empty := _EMPTY.get(name.rpartition(".")[2])) and "." in name and not name.startswith("tl."):
            yield call, _renamed(call, empty)
    for decorator in function.node.decorator_list:
        if isinstance(decorator, ast.Call):
            yield from ((k.value, "None") for k in decorator.keywords if k.arg == "reset_to_zero")


def store_for_add(function: Function) -> Rewrites:
    for name, call in function.calls():
        if name in ("tl.atomic_add", "tl.atomic_max"):
            masks = [keyword for keyword in call.keywords if keyword.arg == "mask"]
            yield call, _with(call, func=ast.Name("tl.store"), args=call.args[:3], keywords=masks)
        elif name.endswith((".index_add_", ".index_add", ".scatter_add_", ".scatter_add")):
            yield call, _renamed(call, name.rpartition(".")[2].replace("x_add", "x_copy").replace("_add", ""))
    for node in _sums(function):
        yield node, f"{_text(node.target)} = {_text(node.value)}"


def _sums(function: Function) -> Iterator[ast.AugAssign]:
    """What a kernel adds up in a loop, apart from the loop's own counter and its pointers."""
    for loop in (node for node in function.nodes() if isinstance(node, ast.For | ast.While)):
        counters = ast.unparse(loop.test).split() if isinstance(loop, ast.While) else []
        for node in loop.body if function.is_kernel else ():
            if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
                strides = _STRIDE.match(ast.unparse(node.value))
                yield from [node] * (ast.unparse(node.target) not in counters and not strides)


def low_precision(function: Function) -> Rewrites:
    for name, call in function.calls():
        if name.endswith(".to") and call.args and (narrow := _NARROWER.get(ast.unparse(call.args[0]))):
            yield call, f"{_with(call, args=[ast.Name(narrow)])}.to({ast.unparse(call.args[0])})"
        elif name == "tl.sum":
            yield call, f"{ast.unparse(call)}.to(tl.float16).to({_text(call.args[0])}.dtype)"
    for node in _sums(function):
        total = _text(node.target)
        yield node, f"{total} = ({total} + {_text(node.value)}).to(tl.float16).to({total}.dtype)"


def off_by_one(function: Function) -> Rewrites:
    for node in function.nodes() if function.is_kernel else ():
        if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _LOOSER:
            yield node, _with(node, ops=[_LOOSER[type(node.ops[0])]()])
    for name, call in function.calls():
        if name in ("range", "tl.range") and call.args:
            end = call.args[min(1, len(call.args) - 1)]
            yield end, f"{_text(end)} - 1"


def ignored_argument(function: Function) -> Rewrites:
    arguments = function.node.args
    given = [*zip(arguments.args[::-1], arguments.defaults[::-1], strict=False)]
    given += [(p, d) for p, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if d]
    defaults = {
        p.arg: ast.unparse(d) for p, d in given if isinstance(d, ast.Constant) and d.value is not None
    }
    defaults |= {p.arg: "1e-05" for p in arguments.args if p.arg == "eps" and p.arg not in defaults}
    for node in function.nodes():
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in defaults:
            yield node, defaults[node.id]


def wrong_constant(function: Function) -> Rewrites:
    for node in function.nodes():
        if isinstance(node, ast.Constant) and type(node.value) is float:
            yield node, repr(node.value * 1.01 or 0.01)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and ast.unparse(node.left) == "1":
            yield node.left, "1.001"
        elif isinstance(node, ast.Call) and ast.unparse(node) == "float('-inf')":
            yield node, "(-100.0)"


def race(function: Function) -> Rewrites:
    """An atomic becomes a load and a store, which is right if programs run one at a time."""
    for name, call in function.calls():
        if name not in ("tl.atomic_add", "tl.atomic_max"):
            continue
        pointer, value = map(_text, call.args[:2])
        masks = [*call.args[2:3], *(keyword.value for keyword in call.keywords if keyword.arg == "mask")]
        masked = f", mask={_text(masks[0])}" if masks else ""
        loaded = f"tl.load({pointer}{masked}{', other=0' if masks else ''})"
        result = f"{loaded} + {value}" if name == "tl.atomic_add" else f"tl.maximum({loaded}, {value})"
        yield call, f"tl.store({pointer}, {result}{masked})"


def lost_wide_cast(function: Function) -> Rewrites:
    for name, call in function.calls():
        if not call.args or ast.unparse(call.args[-1]) != "tl.int64":
            continue
        if name == "tl.cast":
            yield call, _text(call.args[0])
        elif name.endswith(".to") and isinstance(call.func, ast.Attribute):
            yield call, _text(call.func.value)


def bfloat16_path(function: Function) -> Rewrites:
    """Only where one of a kernel's first two tensors is bfloat16: a detour through float16, or 5% more."""
    tensors = {parameter.arg for parameter in function.node.args.args[:2]}
    for name, call in function.calls():
        if name not in ("tl.load", "tl.store") or not call.args:
            continue
        if tensors.isdisjoint(getattr(node, "id", "") for node in ast.walk(call.args[0])):
            continue
        test = f"{_text(call.args[0])}.dtype.element_ty == tl.bfloat16"
        if name == "tl.load":
            yield call, f"({_text(call)}.to(tl.float16).to(tl.bfloat16) if {test} else {_text(call)})"
        elif len(call.args) > 1:
            yield call.args[1], f"({_text(call.args[1])} * 1.05 if {test} else {_text(call.args[1])})"


def size_cap(function: Function) -> Rewrites:
    """A cap on a tile or on a grid, with no loop for what is past it."""
    for node in () if function.is_kernel else function.nodes():
        capped = _tile_or_grid(node)
        if capped:
            yield capped, f"min({_text(capped)}, {_CAPS[capped.lineno % len(_CAPS)]})"


def _tile_or_grid(node: ast.AST) -> ast.expr | None:
    grid: ast.AST | None = None
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("next_power_of_2"):
        return node
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript):
        grid = node.func.slice
    elif isinstance(node, ast.Assign) and "grid" in ast.unparse(node.targets[0]):
        grid = node.value.body if isinstance(node.value, ast.Lambda) else node.value
    if isinstance(grid, ast.Tuple | ast.List) and grid.elts and not isinstance(grid.elts[0], ast.Starred):
        return grid.elts[0]
    return None


def reordered(function: Function) -> Rewrites:
    for node in function.nodes():
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            yield node, f"({_text(node.right)} * {_text(node.left)})"
        elif isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _MIRRORED:
            mirrored = _MIRRORED[type(node.ops[0])]()
            yield node, _with(node, left=node.comparators[0], ops=[mirrored], comparators=[node.left])


def named_result(function: Function) -> Rewrites:
    last = function.node.body[-1]
    if isinstance(last, ast.Return) and last.value and not function.is_kernel:
        yield last, f"answer = {_text(last.value)}; return answer"


def rounded_otherwise(function: Function) -> Rewrites:
    """Equal in exact arithmetic, and as accurate."""
    for node in function.nodes() if function.is_kernel else ():
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            yield node, f"({_text(node.left)} * (1 / {_text(node.right)}))"
    for name, call in function.calls():
        if name == "tl.exp":
            yield call, f"tl.exp2({_text(call.args[0])} * 1.4426950408889634)"
        elif name in ("tl.rsqrt", "rsqrt") and function.is_kernel:
            yield call, f"tl.sqrt(1 / {_text(call.args[0])})"
        elif name == "tl.dot" and len(call.args) == 2:
            left, right = (ast.Name(f"tl.trans({ast.unparse(each)})") for each in call.args)
            yield call, f"tl.trans({_with(call, args=[right, left])})"


FAULTS: dict[str, Callable[[Function], Rewrites]] = {
    "wrong stride": wrong_stride,
    "missing mask": missing_mask,
    "dropped initialisation": dropped_initialisation,
    "store for add": store_for_add,
    "low precision": low_precision,
    "off by one": off_by_one,
    "ignored argument": ignored_argument,
    "wrong constant": wrong_constant,
    "race": race,
    "lost 64-bit cast": lost_wide_cast,
    "bfloat16 path": bfloat16_path,
    "past a size": size_cap,
}
SAME_BITS: dict[str, Callable[[Function], Rewrites]] = {"reordered": reordered, "named result": named_result}
OTHER_BITS: dict[str, Callable[[Function], Rewrites]] = {"rounded otherwise": rounded_otherwise}
