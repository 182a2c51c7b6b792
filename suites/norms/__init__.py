"""Norms: RMSNorm, LayerNorm, GroupNorm and In-Place Activated BatchNorm."""
