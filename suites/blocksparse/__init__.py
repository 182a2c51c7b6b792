"""Block-sparse ops. A tensor is its present blocks, in row-major order, and a (batch, row, column) layout."""
