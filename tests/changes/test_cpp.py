"""Changes to C++: which count as checked once some lines have run, and which ops they reach."""

import textwrap

import pytest

from harness.changes.coverage import Coverage
from harness.changes.cpp.outline import NodeKind, outline_of
from harness.changes.impact import analyse_impact
from harness.changes.marks import Mark
from harness.explain.hunks import HunkDiff
from harness.targets import native_sources
from harness.targets.extensions.recipe import Recipe
from harness.targets.release import Release

PROJECT = {
    "csrc/tiles.h": """\
        #ifndef TILES_H
        #define TILES_H
        constexpr int TILE = 32;
        constexpr int WIDE = 2 * TILE;
        constexpr int SPARE = 3;
        #ifdef USE_ROCM
        constexpr int WARP = 64;
        #else
        constexpr int WARP = 32;
        #endif
        #endif
        """,
    "csrc/ops.cu": """\
        #include "tiles.h"
        namespace {
        __constant__ float factor;
        template <typename T, int N = 4>
        __global__ void __launch_bounds__(128) scale_kernel(T* x, int n) {
          float bias = 0;
          if (n > 1000) {
            bias = 1;
          }
          if (threadIdx.x >= n) return;
          const int at = threadIdx.x;
          x[at] = x[at] * WIDE + bias;  // scales
        #if __CUDA_ARCH__ < 700
          x[at] += WARP;
        #endif
          x[at] -= 1;  // ends
        }
        __global__ void shift_kernel(float* x) { x[0] += factor; }  // shifts
        }
        void scale(Tensor x) { scale_kernel<<<1, 128, 0, stream>>>(x.data(), x.numel()); }  // launches
        void shift(Tensor x) { shift_kernel<<<1, 1>>>(x.data()); }
        void set_factor(float value) { cudaMemcpyToSymbol(factor, &value, 4); }
        PYBIND11_MODULE(_C, m) {
          m.def("scaled", &scale);
          m.def("shifted", &shift);
        }
        """,
}
PACKAGE = "from toy import _C\n\ndef double(x):\n    return _C.scaled(x)\n\ndef move(x):\n    return _C.shifted(x)\n"
SOURCE = textwrap.dedent(PROJECT["csrc/ops.cu"])
SCALES = ("n > 1000", ">= n", "// scales", "// ends", "// launches")


@pytest.fixture
def releases(write, tmp_path):
    def install(side, files):
        site = write(tmp_path / side, {"toy/__init__.py": PACKAGE})
        project = write(tmp_path / f"{side}-project", files)
        native_sources.save(native_sources.listing_of(project), site)
        native_sources.keep(project, site)
        return Release("toy", side, "1", site, "toy")

    def both(before, after):
        assert sum(text.count(before) for text in PROJECT.values()) == 1
        return install("old", PROJECT), install(
            "new", {name: text.replace(before, after) for name, text in PROJECT.items()}
        )

    return both


def unchecked(old, new, ran):
    """`ran` has a piece of each line that ran."""
    lines = new.native_files()["csrc/ops.cu"].read_text().splitlines()
    marks = {
        Mark("csrc/ops.cu", number)
        for number, line in enumerate(lines, 1)
        if any(each in line for each in ran)
    }
    return [each.symbol or each.file for each in Coverage(old, new).unchecked(marks, False, ())]


@pytest.mark.parametrize(
    ("before", "after", "too_little", "enough"),
    [
        ("* WIDE + bias", "* WIDE - bias", ["// shifts"], SCALES),
        ("float bias = 0", "float bias = 2", ["// launches"], [">= n"]),
        ("bias = 1", "bias = 2", SCALES, ["bias = 2"]),
        ("n > 1000", "n > 500", ["n > 500", "// ends"], ["n > 500", "bias = 1"]),
        ("at = threadIdx.x", "at = threadIdx.y", ["n > 1000", ">= n"], SCALES),
        ("x[at] += WARP", "x[at] -= WARP", SCALES, ["-= WARP"]),
        ("          const int at = threadIdx.x;\n", "", [">= n"], SCALES),
        ("TILE = 32", "TILE = 16", ["// shifts"], SCALES),
        ('"shifted", &shift', '"shifted", &scale', ["// shifts"], ["// launches"]),
    ],
)
def test_a_change_is_checked_once_lines_that_show_it_have_run(releases, before, after, too_little, enough):
    old, new = releases(before, after)
    assert len(unchecked(old, new, too_little)) == 1
    assert unchecked(old, new, enough) == []


@pytest.mark.parametrize(
    ("before", "after"),
    [("// scales", "// multiplies"), ("SPARE = 3", "SPARE = 4"), ("float bias = 0;", "float\n bias=0;")],
)
def test_what_changes_no_code_in_use_needs_nothing(releases, before, after):
    assert unchecked(*releases(before, after), []) == []


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ("128, 0, stream>>>", "128>>>", "scale"),
        ("WARP = 64", "WARP = 65", "WARP"),
        ("bias = 1;", "{ bias = 1;", "csrc/ops.cu"),
    ],
)
def test_what_running_cannot_show_stays_unchecked(releases, before, after, named):
    assert unchecked(*releases(before, after), [""]) == [named]


@pytest.mark.parametrize(
    ("before", "after", "reached"),
    [
        ("bias = 1", "bias = 2", ["double"]),
        ("TILE = 32", "TILE = 16", ["double"]),
        ("x[0] += factor", "x[0] -= factor", ["move"]),
        ("&value, 4", "&value, 2", ["move"]),
        ("// scales", "// multiplies", []),
    ],
)
def test_a_change_reaches_the_python_functions_that_lead_to_it(releases, before, after, reached):
    impact = analyse_impact(*releases(before, after))
    assert [name for name in ("double", "move") if not impact.misses([f"toy/__init__.py::{name}"])] == reached


def test_a_change_whose_users_cannot_be_named_may_reach_anything(releases):
    assert analyse_impact(*releases('#include "tiles.h"', '#include "other.h"')) is None


def test_a_hunk_is_undone_in_a_copy(releases, tmp_path):
    old, new = releases("bias = 1", "bias = 2")
    diff = HunkDiff(old, new)
    (hunk,) = diff.hunks(diff.files)
    assert (hunk.file, hunk.symbol, hunk.in_body) == ("csrc/ops.cu", "scale_kernel", True)
    assert diff.undone([hunk], tmp_path / "copy").native_files()["csrc/ops.cu"].read_text() == SOURCE
    assert "bias = 2" in new.native_files()["csrc/ops.cu"].read_text()


def test_declarations_are_found_by_their_brackets(tmp_path):
    path = tmp_path / "a.cuh"
    path.write_bytes(
        b"\xef\xbb\xbftemplate <class T> struct alignas(16) Pair final : Base<T> {\r\n"
        b"  Pair(T a) : first{a}, second(a) { check('}'); }\r\n"
        b'  T operator()(int at) const { return R"(})"[at]; }\r\n'
        b"  T first, second = 1'000;\r\n"
        b"};\r\n"
        b'extern "C" { auto make() -> Pair<int> { return {1}; } }\r\n'
        b"using Floats = Pair<float>; int table[2] = {1, 2};\r\n"
    )
    found = [
        (each.kind, each.names) for each in outline_of(path).nodes if each.kind is not NodeKind.STATEMENT
    ]
    assert found == [
        (NodeKind.TYPE, ("Pair",)),
        (NodeKind.FUNCTION, ("Pair",)),
        (NodeKind.FUNCTION, ()),
        (NodeKind.DECLARATION, ("first", "second")),
        (NodeKind.FUNCTION, ("make",)),
        (NodeKind.DECLARATION, ("Floats",)),
        (NodeKind.DECLARATION, ("table",)),
    ]


TWINS = {
    "csrc/one.cu": '#include "narrow.h"\nvoid scale(float* x) {\n  x[0] *= WIDTH;\n}\n',
    "csrc/two.cu": '#include "narrow.h"\nvoid scale(float* x) {\n  x[0] /= WIDTH;\n}\n',
    "csrc/narrow.h": "constexpr int WIDTH = 32;\n",
    "csrc/wide.h": "constexpr int WIDTH = 64;\n",
}


@pytest.fixture
def built(write, tmp_path):
    def install(side, sources=("csrc/one.cu",), flags=(), files=TWINS, version="1.0"):
        site = write(tmp_path / side, {"toy/__init__.py": PACKAGE})
        project = write(tmp_path / f"{side}-project", files)
        native_sources.save(native_sources.listing_of(project), site)
        native_sources.keep(project, site)
        Recipe("toy._C", sources, (), flags, (), ()).save(site / "toy/_C.so")
        return Release("toy", side, version, site, "toy")

    return install


def left_unchecked(old, new, *ran):
    return [each.file for each in Coverage(old, new).unchecked({Mark(*each) for each in ran}, False, ())]


def test_a_switch_to_another_source_is_a_change_of_what_differs_in_it(built):
    old, new = built("old"), built("new", sources=("csrc/two.cu",))
    assert left_unchecked(old, new) == ["csrc/two.cu"]
    assert left_unchecked(old, new, ("csrc/two.cu", 3)) == []
    impact = analyse_impact(old, new)
    assert impact is None or not impact.misses(["csrc/two.cu::scale"])


def test_so_is_a_switch_to_another_header(built):
    edited = TWINS | {"csrc/one.cu": TWINS["csrc/one.cu"].replace("narrow", "wide")}
    old, new = built("old"), built("new", files=edited)
    assert left_unchecked(old, new) == ["csrc/wide.h"]
    assert left_unchecked(old, new, ("csrc/one.cu", 3)) == []


def test_one_more_include_is_no_change(built):
    edited = TWINS | {"csrc/one.cu": '#include "wide.h"\n' + TWINS["csrc/one.cu"]}
    assert left_unchecked(built("old"), built("new", files=edited)) == []


def test_a_macro_that_the_build_defines_is_a_change_unless_it_is_the_version(built):
    old = built("old", flags=("-DTILE=32", "-DVERSION=1.0"))
    assert left_unchecked(old, built("same", flags=("-DTILE=32", "-DVERSION=1.1"), version="1.1")) == []
    other = built("other", flags=("-DTILE=64", "-DVERSION=1.0"))
    assert (left_unchecked(old, other), analyse_impact(old, other)) == (["setup.py"], None)
