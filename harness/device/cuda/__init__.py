"""A stand-in for `torch.cuda`, so that code written for a GPU runs unchanged.

Every tensor is really on the CPU. `placement` knows which of them the program takes to be on the host,
`tensors` makes torch's functions act accordingly, and `runtime` answers for the card.
"""
