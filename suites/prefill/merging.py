"""The op `merge_image_embeddings`: one chunk's embeddings, and each row's next cursor."""

from collections.abc import Sequence
from itertools import accumulate

from hypothesis import strategies as st
from torch import Tensor

from harness import Args, Data, Floats, Op, Workload


def token_by_token(text: Tensor, is_image: Tensor, images: Tensor, cursor: Tensor) -> dict[str, Tensor]:
    merged, cursors = text.clone(), cursor.tolist()
    for row, column in is_image.nonzero().tolist():
        merged[row, column] = images[cursors[row]]
        cursors[row] += 1
    return {"embeddings": merged, "cursor": cursor.new_tensor(cursors)}


def arguments(flags: list[list[bool]], cursor: list[int], table: int, width: int) -> Args:
    return {
        "text": Floats((len(flags), len(flags[0]), width)),
        "is_image": Data(flags, "bool"),
        "images": Floats((table, width)),
        "cursor": Data(cursor),
    }


@st.composite
def chunks(draw: st.DrawFn, rows: Sequence[str], earlier: int = 0, later: int = 3) -> Args:
    """Rows with "some", "no" or "only" placeholders.

    Earlier chunks took at least `earlier` embeddings of each row, and none if that is 0. Later ones take
    at most `later`.
    """
    columns = draw(st.integers(2, 9))
    flags = []
    for kind in rows:
        some = st.sets(st.integers(0, columns - 1), min_size=1, max_size=columns - 1)
        chosen = draw(some) if kind == "some" else range(columns if kind == "only" else 0)
        flags.append([column in chosen for column in range(columns)])
    taken = [draw(st.integers(earlier, 5 * earlier)) for _ in rows]
    totals = [
        before + sum(row) + draw(st.integers(0, later)) for before, row in zip(taken, flags, strict=True)
    ]
    *firsts, table = accumulate(totals, initial=0)
    cursor = [first + before for first, before in zip(firsts, taken, strict=True)]
    return arguments(flags, cursor, table, draw(st.sampled_from([2, 1, 7, 32])))


def with_cursor(args: Args, cursor: list[int], dtype: str = "int64") -> Args:
    return {**args, "cursor": Data(cursor, dtype)}


def widened_images(args: Args) -> Args:
    table, width = args["images"].shape
    return {**args, "images": Floats((table, width + 1))}


def half_images(batch: int, columns: int, width: int) -> Args:
    flags = [[column < columns // 2 for column in range(columns)]] * batch
    return arguments(flags, [row * columns for row in range(batch)], batch * columns, width)


def least_work(
    aspect: str, text: Tensor, is_image: Tensor, images: Tensor, cursor: Tensor
) -> tuple[int, int]:
    """A token is read from the text or from the table, never both. The table's gradient is dense."""
    return 2 * text.nbytes + is_image.nbytes + (images.nbytes if aspect == "backward" else 0), 0


merge_image_embeddings = Op(
    "merge_image_embeddings",
    chunks(["some"]),
    token_by_token,
    classes={
        "a later chunk": chunks(["some"], earlier=1),
        "a chunk without images": chunks(["no"], earlier=1),
        "a chunk inside an image": chunks(["only"], earlier=1),
        "a cursor at the table's end": chunks(["no"], earlier=1, later=0),
        "no images at all": chunks(["no", "no"], later=0),
        "a batch": chunks(["some", "some"]),
        "a later chunk of a mixed batch": chunks(["some", "no", "only", "some"], earlier=1),
        "rows that share an image": chunks(["some", "some"]).map(lambda args: with_cursor(args, [0, 0])),
        "an int32 cursor": chunks(["some"]).map(lambda args: with_cursor(args, [0], "int32")),
    },
    refuses={
        "one cursor for a batch": chunks(["some", "some"]).map(lambda args: with_cursor(args, [0])),
        "images of another width": chunks(["some"]).map(widened_images),
    },
    exact=["forward"],
    dtypes=["float32", "float16", "bfloat16", "float64"],
    nonfinite=True,
    workload=half_images,
    workloads=[
        Workload("2 x 64 x 64", {"batch": 2, "columns": 64, "width": 64}),
        Workload(
            "16 x 512 x 2560", {"batch": 16, "columns": 512, "width": 2560}, dtype="bfloat16", large=True
        ),
    ],
    least_work=least_work,
)
