"""`InPlaceABN` stands in for BatchNorm: each test does the same thing to both, and compares."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

from impl.norms import InPlaceABN

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(4, 3, 5, 5, generator=generator) * 2 + seed).to(DEVICE)


def both(**options):
    """After one training step, and with parameters that differ from a new layer's."""
    pair = [InPlaceABN(3, activation="identity", **options), nn.BatchNorm2d(3, **options)]
    for layer in pair:
        layer.to(DEVICE)(batch(1))
        for param in layer.parameters():
            nn.init.constant_(param, 0.5)
    return pair


def assert_alike(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict())
    # The scale of InPlaceABN is |weight| + eps.
    assert_close(ours(batch(7)), theirs(batch(7)), atol=1e-4, rtol=1e-4)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_it_has_the_arguments_and_attributes_of_batch_norm():
    assert set(inspect.signature(nn.BatchNorm2d).parameters) <= set(inspect.signature(InPlaceABN).parameters)
    ours, theirs = both(affine=False)
    for name in nn.BatchNorm2d.__constants__:
        assert getattr(ours, name) == getattr(theirs, name)


def test_a_layer_without_a_bias_trains_and_resets():
    layer = InPlaceABN(3, device=DEVICE, bias=False)
    layer(batch(1)).sum().backward()
    layer.reset_parameters()
    assert [name for name, _ in layer.named_parameters()] == ["weight"]


def test_update_bn_averages_the_statistics_anew():
    ours, theirs = both()
    for layer in (ours, theirs):
        update_bn([batch(seed) for seed in (2, 3, 4)], layer.eval())
    assert (ours.num_batches_tracked, ours.momentum, ours.training) == (3, 0.1, False)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("method", ["reset_parameters", "reset_running_stats"])
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}], ids=str)
def test_resetting(method, options):
    pair = both(**options)
    for layer in pair:
        getattr(layer, method)()
    assert_alike(*pair)


def test_a_layer_built_on_the_meta_device_is_initialised_later():
    pair = [InPlaceABN(3, activation="identity", device="meta"), nn.BatchNorm2d(3, device="meta")]
    for layer in pair:
        layer.to_empty(device=DEVICE).reset_parameters()
    assert_alike(*pair)


def test_a_checkpoint_without_a_count_of_batches_loads():
    pair = both()
    saved = {name: value + 1 for name, value in pair[1].state_dict().items() if name != "num_batches_tracked"}
    for layer in pair:
        layer.load_state_dict(saved)
    assert_alike(*pair)


@pytest.mark.parametrize("training", [True, False])
def test_clearing_track_running_stats_freezes_the_statistics(training):
    pair = both()
    for layer in pair:
        layer.train(training).track_running_stats = False
    assert_alike(*pair)


def test_functorch_can_remove_the_statistics():
    pair = both()
    for layer in pair:
        torch.func.replace_all_batch_norm_modules_(layer.eval())
    assert_alike(*pair)


def test_conversion_to_sync_batch_norm_is_refused_since_it_would_drop_the_activation():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), InPlaceABN(3))
    with pytest.raises(TypeError, match="drop the activation"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(model[1], InPlaceABN)


def test_state_from_before_it_was_a_batch_norm_continues_the_same_way():
    ours, theirs = both()
    saved = ours.state_dict()
    saved._metadata[""]["version"] = 1
    loaded = InPlaceABN(3, activation="identity", device=DEVICE)
    loaded.load_state_dict(saved)
    assert_alike(loaded, copy.deepcopy(theirs))

    del ours.affine, ours.track_running_stats
    assert_alike(copy.deepcopy(ours), theirs)  # A copy is made as a pickle is read.
