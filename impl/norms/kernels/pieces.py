"""How a program holds a row of any width in registers.

A Triton tensor's length is a power of two, and padding a row to one would waste up to half of the registers
and the arithmetic. So a row is a tuple of pieces of BLOCK columns each.

A matrix is ragged if its width is no multiple of 16. Its rows then start anywhere, and Triton would load
them an element at a time. So the pieces cover only the stretch of a row that is aligned to 16 elements, and
one more piece, the edge, holds the few elements on either side. The alignment repeats every 16 rows, so
columns are counted from the row's anchor: the last row whose number is a multiple of 16.
"""

import triton
import triton.language as tl

PERIOD = tl.constexpr(16)
# The lanes of the edge. Every other piece is longer.
EDGE = tl.constexpr(32)


@triton.jit
def rows_of(tile: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """A column of row numbers, or a scalar for a single row.

    Statistics take its shape. As a tensor, one would tie the edge to the register layout of the other pieces.
    """
    row = tl.cast(tile, tl.int64) * HEIGHT
    if HEIGHT > 1:
        row += tl.arange(0, HEIGHT)[:, None]
    return row


@triton.jit
def anchor_of(row: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    if RAGGED:
        row = row // PERIOD * PERIOD
    return row


@triton.jit
def row_pieces(
    row: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    PIECES: tl.constexpr,
    FULL: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """The (columns, mask) of each piece. The first FULL of them lie wholly inside the row.

    The `parts` programs that share a row take its pieces in turn, so that only the last ones overhang.
    """
    start, end = 0, width
    if RAGGED:
        first = row % PERIOD * width
        # Triton sees from the products that both are aligned.
        start = tl.cdiv(first, PERIOD) * PERIOD
        end = (first + width) // PERIOD * PERIOD
    # Widened before the pieces' offsets are added, which lets all of them share one address register.
    lanes = (start + part * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    pieces: tl.tuple = ()
    for index in tl.static_range(PIECES):
        columns = lanes + tl.cast(parts, tl.int64) * (index * BLOCK)
        inside = tl.full((BLOCK,), True, tl.int1) if index < FULL else columns < end
        pieces += ((columns, inside),)
    if RAGGED:
        lane = tl.arange(0, EDGE)
        columns = tl.where(lane < PERIOD, start - PERIOD + lane, end - PERIOD + lane).to(tl.int64)
        pieces += ((columns, (columns >= first) & (columns < first + width) & (part == 0)),)
    return pieces


@triton.jit
def load_row(
    x: tl.tensor, steps: tl.tuple, anchor: tl.tensor, real: tl.tensor, rows: tl.tensor, pieces: tl.tuple
) -> tl.tuple:
    """The pieces in float32, with zeros outside the row and in the rows that are not `real`."""
    values: tl.tuple = ()
    for index in tl.static_range(len(pieces)):
        columns, inside = pieces[index]
        if columns.shape[0] == EDGE and x.dtype.element_ty.primitive_bitwidth == 16:
            value = load_in_pairs(x, anchor * steps[0] + columns, inside, rows * tl.cast(steps[0], tl.int64))
        else:
            value = tl.load(x + anchor * steps[0] + columns * steps[1], real & inside, 0.0)
        values += (value.to(tl.float32),)
    return values


@triton.jit
def load_in_pairs(x: tl.tensor, offsets: tl.tensor, inside: tl.tensor, size: tl.tensor) -> tl.tensor:
    """16-bit elements of a tensor of `size`, each cut out of the 32-bit word that holds it.

    Triton prefetches no load of under 4 bytes, and waiting for one would stall a loop's whole pipeline.
    """
    paired = (offsets | 1) < size
    words = tl.load(x.to(tl.pointer_type(tl.int32)) + offsets // 2, inside & paired, 0)
    halves = tl.where(offsets % 2 == 0, words, words >> 16).to(tl.int16).to(x.dtype.element_ty, bitcast=True)
    # The last element of an odd number has no word.
    return tl.where(paired, halves, tl.load(x + offsets, inside & ~paired, 0.0))


@triton.jit
def store_row(
    x: tl.tensor, width: tl.tensor, anchor: tl.tensor, real: tl.tensor, pieces: tl.tuple, values: tl.tuple
) -> None:
    for index in tl.static_range(len(pieces)):
        columns, inside = pieces[index]
        tl.store(x + anchor * width + columns, values[index], real & inside)


@triton.jit
def load_parameter(vector: tl.tensor, piece: tl.tuple) -> tl.tensor:
    """For a ragged matrix, `vector` holds 16 copies end to end, which gives it the rows' alignment."""
    columns, inside = piece
    return tl.load(vector + columns, inside, 0.0).to(tl.float32)


@triton.jit
def fold(terms: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Adds the pieces to each other, since each reduction across warps stops them all. Edges fit in one."""
    total = terms[0]
    edges = tl.zeros((EDGE,), tl.float32)
    for index in tl.static_range(1, len(terms)):
        if terms[index].shape[-1] == EDGE:
            edges += terms[index]
        else:
            total += terms[index]
    edge_sum = 0.0
    if terms[len(terms) - 1].shape[-1] == EDGE:
        edge_sum = tl.sum(edges)
    return total, edge_sum


@triton.jit
def row_sums(terms: tl.tuple) -> tl.tensor:
    total, edge_sum = fold(terms)
    return tl.sum(total, -1, keep_dims=len(total.shape) > 1) + edge_sum


@triton.jit
def paired_row_sums(first: tl.tuple, second: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """`row_sums` of both, in one reduction."""
    first_total, first_edge = fold(first)
    second_total, second_edge = fold(second)
    both = tl.join(first_total, second_total)
    first_sums, second_sums = tl.split(tl.sum(both, -2, keep_dims=len(both.shape) > 2))
    return first_sums + first_edge, second_sums + second_edge


@triton.jit
def added(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for index in tl.static_range(len(first)):
        sums += (first[index] + second[index],)
    return sums


@triton.jit
def multiplied(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    products: tl.tuple = ()
    for index in tl.static_range(len(first)):
        products += (first[index] * second[index],)
    return products
