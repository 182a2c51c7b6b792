"""Fused norms: RMSNorm, LayerNorm, GroupNorm and In-Place Activated BatchNorm."""

from impl.norms import abn
from impl.norms.activation import Activation
from impl.norms.groups import group_norm
from impl.norms.inplace import InPlaceABN, inplace_abn
from impl.norms.rows import fused_add_rms_norm, layer_norm, rms_norm

__all__ = [
    "Activation",
    "InPlaceABN",
    "abn",
    "fused_add_rms_norm",
    "group_norm",
    "inplace_abn",
    "layer_norm",
    "rms_norm",
]
