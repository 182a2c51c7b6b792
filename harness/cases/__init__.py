"""A case is plain data. This package draws cases and turns them into tensors."""
