"""Projects with a CUDA extension, from installing them to a hunk of C++. These need nvcc, or fetch it."""

import pytest

from harness.targets.extensions import toolkit

pytestmark = pytest.mark.slow
SETUP = """
    from setuptools import setup
    from torch.utils.cpp_extension import BuildExtension, CUDAExtension
    setup(name="toy", version="1", packages=["toy"], ext_modules=[CUDAExtension("toy._C", ["csrc/k.cu"])],
          cmdclass={"build_ext": BuildExtension})
"""
KERNELS = """
    __global__ void twice_kernel(const float* x, float* y, int count) {
      int at = blockIdx.x * blockDim.x + threadIdx.x;
      if (at < count) y[at] = 2 * x[at];
    }
    extern "C" void twice(const float* x, float* y, int count) {
      twice_kernel<<<(count + 31) / 32, 32>>>(x, y, count);
      if (count == -7) {
        cudaMemset(y, 0, 4);
      }
    }
"""
THROUGH_CTYPES = """
    import ctypes, pathlib, torch
    library = ctypes.CDLL(str(next(pathlib.Path(__file__).parent.glob("_C*.so"))))
    def twice(x):
        x = x.float().contiguous()
        y = torch.empty_like(x)
        library.twice(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), x.numel())
        return y
    def half(x):
        return x / 2
"""
SCRIPT = "import torch, toy\nx = torch.randn(4, 32, device='cuda')\n"


@pytest.fixture
def gate(cli, write, tmp_path):
    def run(files, edits, calls, *flags):
        for side in ("old", "new"):
            write(tmp_path / side, {"setup.py": SETUP, **files})
        for name, before, after in edits:
            path = tmp_path / "new" / name
            assert before in path.read_text()
            path.write_text(path.read_text().replace(before, after))
        write(tmp_path, {"train.py": SCRIPT + calls})
        return cli(
            "gate",
            "old",
            "new",
            "--package",
            "toy",
            "--script",
            "train.py",
            "--cases",
            1,
            *flags,
            cwd=tmp_path,
        )

    return run


def test_a_fault_in_a_kernel_is_found_with_its_line_and_its_hunk(gate):
    edits = [("csrc/k.cu", "at < count", "at <= count"), ("csrc/k.cu", "y, 0, 4", "y, 1, 4")]
    done = gate(
        {"csrc/k.cu": KERNELS, "toy/__init__.py": THROUGH_CTYPES},
        edits,
        "toy.twice(x)\ntoy.half(x)",
        "--device",
        "cpu",
    )
    assert done.status == 1, done.out + done.err
    assert "writes out of bounds, outside the tensor of argument 2 in twice_kernel (k.cu:4)" in done.words
    assert "REGRESSED csrc/k.cu:4, twice_kernel - if (at < count)" in done.words
    assert [(each["file"], each["lines"]) for each in done.report["unchecked"]] == [("csrc/k.cu", [9])]
    assert [each["path"] for each in done.report["source"]["files"] if not each["noise"]] == ["csrc/k.cu"]
    assert "UNAFFECTED toy.half" in done.words and "1 kernel compiled for sm_90" in done.words


@pytest.mark.extended
@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        ("no C++", (), "it does not compile: csrc/k.cu(1): error"),
        ("#include <torch/torch.h>", ("--build-limit", 2), "Raise --build-limit"),
    ],
)
def test_an_extension_that_is_not_built_blocks_only_its_own_calls(gate, source, flags, reason):
    package = """
        import torch
        from toy import _C
        from toy._C import twice as doubled
        @torch.library.register_fake("toy::thrice")
        def _(x):
            return x.clone()
        def half(x):
            return x / 2
        def twice(x):
            return doubled(x)
    """
    files = {
        "csrc/k.cu": f'{source}\nint limit = 1;\nTORCH_LIBRARY(toy, m) {{ m.def("thrice", &limit); }}',
        "toy/__init__.py": package,
    }
    edits = [("toy/__init__.py", "x / 2", "x / 3"), ("csrc/k.cu", "limit = 1", "limit = 2")]
    done = gate(files, edits, "toy.half(x)\ntoy.twice(x)", "--only", "numerics", "--no-causes", *flags)
    assert {each["op"] for each in done.found(status="regressed")} == {"toy.half"}, done.out + done.err
    assert any(reason in each["summary"] for each in done.found(op="toy.twice", status="not-checked"))
    assert [each["file"] for each in done.report["unchecked"]] == ["csrc/k.cu"]


@pytest.mark.extended
def test_an_operator_that_a_script_calls_is_an_op(gate):
    operator = """
        #include <ATen/ops/empty_like.h>
        #include <torch/library.h>
        at::Tensor doubled(const at::Tensor& given) {
          TORCH_CHECK(given.scalar_type() == at::kFloat, "only float32");
          auto x = given.contiguous(), y = at::empty_like(x);
          twice(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
          return y;
        }
        TORCH_LIBRARY(kernels, m) { m.def("doubled(Tensor x) -> Tensor"); }
        TORCH_LIBRARY_IMPL(kernels, CUDA, m) { m.impl("doubled", doubled); }
    """
    package = """
        import torch
        from toy import _C
        @torch.library.register_fake("kernels::doubled")
        def _(x):
            return x.clone()
    """
    files = {"csrc/k.cu": KERNELS + operator, "toy/__init__.py": package}
    calls = "torch.ops.kernels.doubled(x)\ntorch.ops.kernels.doubled(x.to('meta'))"
    done = gate(files, [("csrc/k.cu", "given.contiguous()", "given")], calls, "--only", "numerics")
    assert "input sliced" in done.classes(op="torch.ops.kernels.doubled", status="regressed"), (
        done.out + done.err
    )
    assert "- auto x = given.contiguous()" in done.words


@pytest.mark.extended
def test_nvcc_is_fetched_where_the_machine_has_none(gate, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "nowhere"))
    assert toolkit.on_this_machine() is None
    files = {"csrc/k.cu": KERNELS, "toy/__init__.py": THROUGH_CTYPES}
    done = gate(files, [("csrc/k.cu", "2 * x[at]", "x[at] + x[at]")], "toy.twice(x)", "--device", "cpu")
    assert (done.status, done.report["unchecked"]) == (0, []), done.out + done.err


def test_a_binary_from_elsewhere_is_refused_by_name(cli, write, tmp_path):
    files = {"toy/__init__.py": "from toy import _C  # For 'cuda'.", "toy/_C.so": "\x7fELF .nv_fatbin\0"}
    write(
        tmp_path,
        {
            "train.py": "import toy\ntoy._C.forward()",
            **{f"wheel/{name}": text for name, text in files.items()},
        },
    )
    done = cli(
        "compare",
        "wheel",
        "wheel",
        "--script",
        "train.py",
        "--only",
        "numerics",
        "--device",
        "cpu",
        cwd=tmp_path,
    )
    assert "toy._C was not built here: it came as a binary" in done.words
    assert not done.out.startswith("SAFE")
