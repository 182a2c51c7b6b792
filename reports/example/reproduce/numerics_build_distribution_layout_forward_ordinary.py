# blksprs 1.10.2
# build_distribution_layout, forward, ordinary: raises CompilationError: at 41:4:
# AssertionError('initial value for `dst_col_idx` is of type int32[constexpr[16], constexpr[16]], but
# the then block redefines it as int64[constexpr[16], constexpr[16]]') in both
import blksprs.layouting
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test():
    run()


def run():
    inputs = {
        'index': torch.tensor([[[7, 13, 10, 10, 7, 7, 15, 2, 9, 1, 5, 14, 5, 3, 9, 11], [7, 9, 0, 9, 7, 4, 13, 3, 2, 8, 10, 10, 11, 7, 3, 11], [0, 6, 10, 13, 7, 14, 2, 6, 15, 3, 10, 8, 1, 14, 14, 9], [10, 7, 14, 7, 1, 12, 15, 9, 14, 4, 4, 3, 11, 11, 11, 3], [9, 1, 13, 0, 10, 2, 3, 3, 2, 15, 2, 1, 2, 15, 2, 9], [0, 8, 1, 10, 14, 12, 12, 3, 14, 15, 8, 0, 10, 11, 4, 7], [6, 13, 11, 15, 0, 5, 14, 2, 5, 9, 4, 1, 5, 15, 12, 8], [14, 14, 15, 4, 4, 14, 6, 12, 5, 4, 5, 10, 14, 1, 1, 15], [12, 0, 13, 7, 2, 11, 12, 10, 10, 1, 2, 8, 0, 0, 9, 7], [1, 5, 5, 9, 14, 15, 12, 5, 6, 0, 5, 15, 9, 13, 1, 4], [2, 9, 1, 0, 12, 11, 14, 8, 13, 8, 0, 15, 8, 5, 5, 9], [11, 2, 15, 11, 0, 4, 3, 4, 11, 4, 7, 15, 11, 14, 1, 8], [5, 4, 10, 13, 4, 10, 0, 14, 3, 8, 14, 1, 15, 14, 1, 2], [13, 7, 5, 14, 8, 13, 7, 3, 14, 5, 15, 7, 15, 4, 0, 2], [5, 8, 7, 6, 0, 7, 8, 10, 7, 0, 1, 15, 12, 1, 7, 14], [9, 3, 4, 7, 2, 3, 5, 6, 6, 12, 0, 10, 1, 8, 2, 5]]], dtype=torch.int64).to(DEVICE),
        'layout': torch.tensor([[[True]]], dtype=torch.bool).to(DEVICE),
    }
    result = blksprs.layouting.build_distribution_layout(inputs['index'], inputs['layout'], 2, (1, 16, 16), 16)


if __name__ == "__main__":
    test()
    print("passed")
