"""The suite's own power: it catches both faults of a shared cursor, and each class holds its trigger."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import impl.prefill
from harness import Data, Floats
from impl.prefill import driver, merge
from suites.prefill import impl_binding
from suites.prefill.chunking import chunked_prefill
from suites.prefill.merging import merge_image_embeddings

FEW = settings(max_examples=8, deadline=None, derandomize=True, database=None, phases=[Phase.generate])


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than on these sizes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def resets_without_images(text, is_image, images, cursor):
    merged, moved = merge.merge_image_embeddings(text, is_image, images, cursor)
    return merged, moved * is_image.any(1)


def shared_by_the_batch(text, is_image, images, cursor):
    merged, moved = merge.merge_image_embeddings(text, is_image, images, cursor[:1].expand_as(cursor))
    return merged, moved.max().expand_as(cursor)


def tensor(spec, generator):
    if isinstance(spec, Floats):
        return torch.randn(spec.shape, generator=generator, dtype=torch.float64) * spec.std
    return torch.tensor(spec.values, dtype=getattr(torch, spec.dtype)) if isinstance(spec, Data) else spec


def is_right(op, args):
    generator = torch.Generator().manual_seed(0)
    args = {name: tensor(spec, generator) for name, spec in args.items()}
    actual, wanted = getattr(impl_binding, op.name)(**args)(), op.oracle(**args)
    if isinstance(wanted, dict):
        return all(torch.equal(actual[name], value) for name, value in wanted.items())
    return bool(((actual - wanted)[~wanted.isnan()].abs() < 1e-9).all())


@pytest.mark.parametrize(
    ("fault", "op", "input_class"),
    [
        (resets_without_images, merge_image_embeddings, "a chunk without images"),
        (resets_without_images, chunked_prefill, "a text chunk between causal images"),
        (shared_by_the_batch, merge_image_embeddings, "a batch"),
        (shared_by_the_batch, chunked_prefill, "rows with different images"),
    ],
    ids=lambda value: getattr(value, "__name__", getattr(value, "name", value)),
)
@FEW
@given(data=st.data())
def test_every_case_of_its_class_catches_a_fault_that_ordinary_cases_miss(fault, op, input_class, data):
    trigger, ordinary = data.draw(op.classes[input_class]), data.draw(op.cases)
    assert is_right(op, trigger)
    with pytest.MonkeyPatch.context() as patch:
        for module in (impl.prefill, driver):
            patch.setattr(module, "merge_image_embeddings", fault)
        assert not is_right(op, trigger)
        assert is_right(op, ordinary)


@FEW
@given(chunked_prefill.classes["a boundary moved off an image"])
def test_a_boundary_inside_a_bidirectional_image_changes_the_answer(args):
    def regular(is_image, chunk_size, bidirectional):
        return impl.prefill.plan_boundaries(is_image, chunk_size, bidirectional=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "plan_boundaries", regular)
        assert not is_right(chunked_prefill, args)


@pytest.mark.parametrize("input_class", chunked_prefill.classes)
@FEW
@given(data=st.data())
def test_a_class_holds_the_trigger_that_it_names(input_class, data):
    args = data.draw(chunked_prefill.classes[input_class])
    prompts, chunk, window = args["prompts"], args["chunk"], args["window"]
    (length,) = {len(prompt) for prompt in prompts}
    cut = any(prompt[c - 1 : c + 1] == "##" for prompt in prompts for c in range(chunk, length, chunk))
    assert length > chunk
    assert cut == ("across" in input_class or "boundary" in input_class)
    assert (length > window) == ("window" in input_class or "one token" in input_class)
    if "later chunk" in input_class:
        assert "#" in prompts[0][chunk:]
    if "padd" in input_class:
        assert prompts[0].startswith(".") == ("right" not in input_class)
        assert prompts[0].endswith(".") == ("left" not in input_class)


@settings(FEW, max_examples=40)
@given(
    rows=st.lists(st.lists(st.sampled_from(["a", "bc", "####d"]), max_size=4), min_size=1, max_size=3),
    data=st.data(),
)
def test_chunked_equals_whole_for_any_batch_and_any_chunk_size_that_can_be_planned(rows, data):
    texts = ["".join(row) for row in rows]
    length = max(map(len, texts)) + 1
    prompts = [("." * data.draw(st.integers(0, length - len(t))) + t).ljust(length, ".") for t in texts]
    args = {
        **data.draw(chunked_prefill.cases),
        "prompts": prompts,
        "pixels": Floats(("".join(texts).count("####"), 3, 2, 2)),
        "chunk": data.draw(st.integers(1, length + 2)),
        "window": data.draw(st.integers(4, 8)),
        "bidirectional": data.draw(st.booleans()),
        "cache": data.draw(st.sampled_from(["dynamic", "static"])),
    }
    try:
        assert is_right(chunked_prefill, args)
    except ValueError as error:
        assert args["bidirectional"] and "is too small" in str(error)
