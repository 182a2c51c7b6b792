"""Real pip against an index on this machine that is private, patchy or gone."""

import hashlib
import importlib.metadata
import shutil
from pathlib import Path

import pytest
from packaging.version import Version

from harness.common.errors import BrokenRelease, HarnessError, without_credentials
from harness.targets import cache
from harness.targets.download import download
from harness.targets.index import Index
from tests.support.local_index import PASSWORD, USER, install, project, sdist, wheel

pytestmark = pytest.mark.slow


def compare(cli, *arguments):
    return cli("compare", *arguments, "--package", "toy", "--only", "source,api")


def test_without_a_network_the_cache_serves_and_the_rest_says_how(index):
    wheel(index.folder, "1.0")
    release = install("1.0")
    index.stop()
    assert install("1.0").root == install("latest", offline=True).root == release.root
    with pytest.raises(HarnessError, match=r"could not be reached.*--offline and --find-links"):
        install("2.0")


def test_a_failing_index_is_not_taken_for_a_missing_or_a_broken_release(index):
    file = wheel(index.folder, "1.0").name
    for faults, words in (
        ({"toy": 502}, "failed with HTTP 502"),
        ({"toy": "empty"}, "gave an empty page for toy"),
        ({file: 404}, "could not be fetched"),
        ({file: "cut"}, "could not be fetched"),
    ):
        index.faults = faults
        with pytest.raises(HarnessError, match=rf"(?s){words}.*Try again") as caught:
            install("1.0")
        assert (type(caught.value), list(cache.entries())) == (HarnessError, [])
    index.faults = {}
    assert install("1.0").version == "1.0"


def test_an_index_that_fails_between_a_release_and_its_dependency_loses_nothing(index):
    path = wheel(index.folder, "1.0", metadata="Requires-Dist: needed\n")
    wheel(index.folder, "3.0", name="needed")
    index.faults = {"needed": 502}
    with pytest.raises(HarnessError, match="failed with HTTP 502"):
        install(path)
    index.faults = {}
    assert (install(path).dependencies[0] / "needed/__init__.py").is_file()


def test_a_private_index_works_and_its_password_is_written_nowhere(cli, index, tmp_path, monkeypatch):
    index.private = True
    wheel(index.folder, "1.0")
    refused = wheel(index.folder, "2.0").name
    url = f"http://{USER}:{PASSWORD}@{index.host}/token-{PASSWORD}/simple"
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {url}\nquiet = 1\nrequire-virtualenv = true\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_INDEX_URL")
    runs = [compare(cli, "1.0", "1.0")]
    index.faults[refused] = 403
    runs.append(compare(cli, "1.0", "2.0"))
    monkeypatch.setenv("PIP_INDEX_URL", url.replace(f":{PASSWORD}", f":not-{PASSWORD}"))
    runs.append(compare(cli, "1.0", "latest"))
    runs.append(compare(cli, "1.0", f"git+http://{USER}:{PASSWORD}@{index.host}/absent.git@main"))
    assert [run.status for run in runs] == [0, 3, 3, 3]
    assert "refused access to toy (HTTP 401)" in runs[2].err
    files = [
        path for top in (runs[0].folder, cache.cache_root()) for path in top.rglob("*") if path.is_file()
    ]
    assert PASSWORD not in "".join(
        [*(run.out + run.err for run in runs), *map(str, (f.read_bytes() for f in files))]
    )


@pytest.mark.parametrize(
    "url",
    [
        "https://me:p@ss@example.com/a",
        "https://me:p/ss@example.com/a",
        "https://token@example.com/a",
        "https://example.com/a?token=secret",
    ],
)
def test_no_message_holds_credentials(url):
    assert (
        without_credentials(f"at {url} now")
        == str(HarnessError(f"at {url} now"))
        == "at https://example.com/a now"
    )


def test_latest_skips_yanked_and_pre_releases_and_each_can_be_named(cli, index):
    wheel(index.folder, "1.0")
    wheel(index.folder, "2.0rc1")
    index.marks[wheel(index.folder, "1.1").name] = 'data-yanked="wrong gradients"'
    assert install("latest").version == "1.0"
    report = compare(cli, "1.1", "2.0.RC1").report
    assert (report["old"]["version"], report["new"]["version"]) == ("1.1", "2.0rc1")
    assert report["notices"] == ["toy 1.1 was yanked from the index: wrong gradients"]


def test_each_spelling_of_a_version_and_a_name_is_one_release(cli, index):
    for version in ("1.1", "1.10.0", "1.10.2"):
        wheel(index.folder, version, name="toy_kernels")
    release = install("1.10", "Toy.Kernels")
    with pytest.raises(HarnessError, match=r"no release 1\.10\.1 on the index. Nearest: 1.1, 1.10.0, 1.10.2"):
        install("1.10.1", "toy-kernels")
    index.stop()
    assert (release.version, install("v1.10.0", "toy_kernels").root) == ("1.10.0", release.root)
    done = cli("compare", "TOY_kernels==1.10", "toy-kernels==v1.10.0.0", "--only", "api")
    assert (done.status, done.report["package"]) == (0, "toy-kernels")


def test_a_release_for_another_python_or_platform_says_so(index):
    index.marks[wheel(index.folder, "1.0").name] = 'data-requires-python="&lt;3.8"'
    wheel(index.folder, "2.0", metadata="Requires-Python: >=4\n")
    wheel(index.folder, "3.0", tag="cp36-cp36m-win_amd64")
    for version, words in (
        ("1.0", "needs Python <3.8"),
        ("2.0", "needs Python >=4"),
        ("3.0", "no wheel for this"),
    ):
        with pytest.raises(HarnessError, match=words):
            install(version)


def test_a_release_for_another_torch_gets_the_installed_one_and_a_notice(cli, index):
    path = wheel(index.folder, "1.0", metadata="Requires-Dist: torch<1\n")
    (notice,) = set(compare(cli, path, path).report["notices"])
    assert f"asks for torch<1, and gets the installed {importlib.metadata.version('torch')}" in notice


def test_an_sdist_is_built_and_one_that_fails_is_a_broken_release(index, tmp_path):
    for version, before in (("1.0", "pass"), ("2.0", "raise ValueError('no nvcc')")):
        folder = project(tmp_path / version, version, before)
        sdist(index.folder, version, {path.name: path.read_bytes() for path in folder.iterdir()})
    assert install("1.0").version == "1.0"
    with pytest.raises(BrokenRelease, match=r"(?s)does not build.*no nvcc"):
        install("2.0")


def test_a_zipped_sdist_is_fetched_and_must_have_the_index_s_hash(index):
    path = wheel(index.folder, "1.0", "MARK = 1").rename(index.folder / "toy-1.0.zip")
    index.hashes[path.name] = "0" * 64
    with pytest.raises(HarnessError, match="DO NOT MATCH THE HASHES"):
        install("1.0")
    index.hashes[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    assert (install("1.0").root / "toy/__init__.py").read_text() == "MARK = 1"


def test_a_wheel_built_again_under_its_name_in_a_folder_with_spaces_and_accents(index, tmp_path):
    for code in ("first", "second"):
        wheel(links := tmp_path / "mes roués 100%", "1.0", code)
        release = install("1.0", find_links=[links], offline=True)
        assert (release.root / "toy/__init__.py").read_text() == code


@pytest.mark.parametrize("suffix", [".tar.gz", ".zip"])
def test_fetching_an_sdist_runs_none_of_it(index, tmp_path, suffix):
    """pip has no flag for that, so it rests on how pip opens an archive. See fetch_only.py."""
    folder = project(tmp_path / "toy-1.0", "1.0", f"open({str(tmp_path / 'ran')!r}, 'w')")
    served = shutil.make_archive(
        index.folder / "toy-1.0", {".zip": "zip"}.get(suffix, "gztar"), tmp_path, folder.name
    )
    (tmp_path / "fetched").mkdir()
    fetched = download("toy", Version("1.0"), Index(), tmp_path / "fetched", source_only=False).archive
    assert (fetched.read_bytes(), (tmp_path / "ran").exists()) == (Path(served).read_bytes(), False)
