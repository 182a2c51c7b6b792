"""What the check of `impl` against the oracles cannot see."""

import doctest
import re
from itertools import combinations, pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from impl.prefill import chunked_prefill, first_cursor, merge_image_embeddings, plan_boundaries
from suites.prefill.merging import token_by_token
from suites.prefill.tokens import PADDING, PLACEHOLDER, token_ids

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def placeholders(*prompts, device="cpu"):
    return token_ids(prompts, device) == PLACEHOLDER


def embed(ids):
    return ids[..., None].float()


def drive(prompts, images=None, step=lambda chunk, seen: (chunk.embeddings, [*seen, chunk]), **options):
    """The merged embeddings, and every chunk that the step was given."""
    ids = token_ids(prompts)
    defaults = {"chunk_size": 4, "bidirectional": True, "mask": ids != PADDING, "embed": embed}
    return chunked_prefill(step, [], ids, images, image_token=PLACEHOLDER, **(defaults | options))


def merges_every_chunk(merge, device="cpu"):
    """Three chunks of (2, 3), in which each row has its own mix of text and placeholders."""
    is_image = placeholders("a##abc##a", "abc###a#b", device=device)
    images, cursor = torch.randn(8, 5, device=device), first_cursor(is_image)
    for flags in is_image.split(3, 1):
        inputs = (torch.randn(2, 3, 5, device=device), flags.contiguous(), images, cursor.clone())
        wanted = token_by_token(*inputs)
        merged, cursor = merge(*inputs)
        assert torch.equal(merged, wanted["embeddings"])
        assert torch.equal(cursor, wanted["cursor"])
    assert cursor.tolist() == [4, 8]


def merge_inputs(device="cpu", **changed):
    inputs = {
        "text": torch.zeros(2, 3, 5, device=device),
        "is_image": placeholders("abc", "abc", device=device),
        "images": torch.zeros(8, 5, device=device),
        "cursor": torch.zeros(2, dtype=torch.int64, device=device),
    }
    return tuple((inputs | changed).values())


class Merge(torch.nn.Module):
    def forward(self, text, is_image, images, cursor):
        return merge_image_embeddings(text, is_image, images, cursor)


def test_one_export_serves_every_chunk_and_other_sizes():
    batch, columns, table = torch.export.dims("batch", "columns", "table", min=2)
    shapes = ({0: batch, 1: columns}, {0: batch, 1: columns}, {0: table}, {0: batch})
    example = (torch.zeros(4, 6, 5), torch.zeros(4, 6).bool(), torch.zeros(11, 5), torch.zeros(4).long())
    merges_every_chunk(torch.export.export(Merge(), example, dynamic_shapes=shapes).module())


def test_the_merge_reads_no_value_on_the_host():
    merged, cursor = merge_image_embeddings(*merge_inputs("meta"))
    assert (merged.shape, cursor.shape) == ((2, 3, 5), (2,))


@needs_gpu
def test_one_cuda_graph_serves_every_chunk():
    buffers, graph = merge_inputs("cuda"), torch.cuda.CUDAGraph()
    merge_image_embeddings(*buffers)
    with torch.cuda.graph(graph):
        outputs = merge_image_embeddings(*buffers)

    def replay(*inputs):
        for buffer, value in zip(buffers, inputs, strict=True):
            buffer.copy_(value)
        graph.replay()
        return outputs

    merges_every_chunk(replay, "cuda")


@needs_gpu
def test_the_driver_does_not_synchronise_between_chunks():
    def step(chunk, cache):
        torch.cuda.set_sync_debug_mode("error")
        return chunk.embeddings, cache

    ids, images = token_ids(["a##bcd##e", "abcd##efg"], "cuda"), torch.ones(6, 1, device="cuda")
    try:
        chunked_prefill(
            step, None, ids, images, embed=embed, image_token=PLACEHOLDER, chunk_size=4, bidirectional=True
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("table", "cursor", "lost"), [(2, 1, [0, 0, 1]), (2, -1, [0, 1, 0]), (0, 0, [0, 1, 1])]
)
def test_a_placeholder_outside_the_table_becomes_nan(table, cursor, lost):
    merged, _ = merge_image_embeddings(
        torch.zeros(1, 3, 1), placeholders("a##"), torch.ones(table, 1), torch.tensor([cursor])
    )
    assert merged.isnan().flatten().tolist() == lost


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("a#", min_size=7, max_size=7), min_size=1, max_size=3), st.integers(1, 8))
def test_the_plan_has_the_fewest_chunks_and_fails_only_if_there_is_none(prompts, size):
    whole = [cut for cut in range(1, 7) if all(prompt[cut - 1 : cut + 1] != "##" for prompt in prompts)]
    plans = [[0, *cuts, 7] for count in range(7) for cuts in combinations(whole, count)]
    least = min(max(stop - start for start, stop in pairwise(plan)) for plan in plans)
    fitting = [plan for plan in plans if all(stop - start <= size for start, stop in pairwise(plan))]
    if fitting:
        plan = plan_boundaries(placeholders(*prompts), size, bidirectional=True)
        assert plan in fitting
        assert len(plan) == len(fitting[0])
    else:
        with pytest.raises(ValueError, match=f"at least {least}"):
            plan_boundaries(placeholders(*prompts), size, bidirectional=True)


@pytest.mark.parametrize(("pad", "columns"), [("last", [2, 4, 4]), ("all", [4, 4, 4]), ("none", [2, 4, 1])])
def test_pad_names_the_chunks_that_are_filled_up(pad, columns):
    merged, chunks = drive([".a###bc"], torch.full((3, 1), 9.0), pad=pad)
    assert merged.flatten().tolist() == [0, 2, 9, 9, 9, 3, 4]
    assert [chunk.mask.shape[1] for chunk in chunks] == columns
    assert torch.cat([chunk.positions[chunk.mask] for chunk in chunks]).tolist() == [0, 1, 2, 3, 4, 5]


def test_images_come_for_the_batch_or_by_row():
    images = torch.arange(10.0, 16.0).view(3, 2, 1)
    for given_as in (images, images.flatten(0, 1), [images[:2], None, images[2]]):
        merged, _ = drive(["##a##", "abcde", "..##a"], given_as)
        assert merged[[0, 2], :, 0].tolist() == [[10, 11, 2, 12, 13], [0, 0, 14, 15, 2]]


def test_a_masked_placeholder_is_padding():
    merged, _ = drive(["##a"], torch.full((1, 1), 9.0), mask=torch.tensor([[0, 1, 1]]))
    assert merged.flatten().tolist() == [0, 9, 2]


def test_a_step_may_reuse_its_output_buffer():
    buffer = torch.zeros(1, 4, 1)
    merged, _ = drive(["abcdef"], step=lambda chunk, cache: (buffer.copy_(chunk.embeddings), cache))
    assert merged.flatten().tolist() == [2, 3, 4, 5, 6, 7]


ONE, TWO = torch.ones(1, 1), torch.ones(2, 1)
REFUSALS = {
    "3 image placeholders (by row: [2, 1]) but there are 2": lambda: drive(["##", "a#"], TWO),
    "row 0 has 2 image placeholders but 1 image embeddings": lambda: drive(["##", "a#"], [ONE, TWO]),
    "row 1 has 1 image placeholders but 0": lambda: drive(["ab", "a#"]),
    "no whole number of images of 2 tokens": lambda: drive(["#a", "a#"], TWO[None]),
    "1 entries for 2 rows": lambda: drive(["#a", "ab"], [ONE]),
    "widths [1, 2]": lambda: drive(["#", "#"], [ONE, TWO.T]),
    "or (images, tokens, width)": lambda: drive(["#"], torch.ones(1)),
    "an image of row 1 fills columns 1 to 2": lambda: drive(["abc", "a##"], TWO, chunk_size=1),
    "rows [0, 1] overlap to fill columns 0 to 2": lambda: drive(["##a", "a##"], [TWO, TWO], chunk_size=2),
    "chunk_size=0": lambda: drive(["a"], chunk_size=0),
    "at least one token": lambda: drive([""]),
    "give the shape of ids": lambda: drive(["ab"], mask=ONE),
    "pad=True": lambda: drive(["a"], pad=True),
    "must start with (batch, columns)": lambda: drive(["a"], step=lambda chunk, cache: (ONE, cache)),
    "one cursor for each row": lambda: merge_image_embeddings(*merge_inputs(cursor=torch.tensor(0))),
    "give int32 or int64": lambda: merge_image_embeddings(*merge_inputs(cursor=torch.zeros(2))),
    "give a bool tensor": lambda: merge_image_embeddings(*merge_inputs(is_image=torch.zeros(2, 3))),
    "as wide as text": lambda: merge_image_embeddings(*merge_inputs(images=TWO)),
    "one floating-point dtype": lambda: merge_image_embeddings(*merge_inputs(images=torch.ones(1, 5).half())),
    "use one device": lambda: merge_image_embeddings(*merge_inputs(images=torch.ones(1, 5, device="meta"))),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_an_error_says_what_is_wrong(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        REFUSALS[message]()


def test_the_worked_example_in_the_docs_runs():
    page = Path(__file__).parents[3] / "docs" / "prefill.md"
    example = doctest.DocTestParser().get_doctest(page.read_text().replace("```", ""), {}, page.name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed
