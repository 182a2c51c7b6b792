import pytest

from harness import Binding
from harness.common.errors import BrokenRelease
from harness.worker.process import Pool
from tests.support.local_index import install, sdist, wheel

pytestmark = pytest.mark.slow

FILES = {"toy/__init__.py": "import absent", "toy/optim/__init__.py": "RULE = 1", "toy/models.py": ""}


def take(target, module="toy.optim"):
    return install(target, bindings=(Binding("toy", module=module, source_only=True),))


def code(release):
    return [name for name in release.files() if name.endswith(".py")]


def test_one_module_of_an_sdist_is_taken_and_imports_and_nothing_is_built(index, tmp_path):
    sdist(index.folder, "1.0", FILES | {"setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    wheel(index.folder, "1.0")
    release = take("1.0")
    assert (release.version, code(release), release.dependencies) == ("1.0", ["toy/optim/__init__.py"], ())
    assert not (tmp_path / "ran").exists()
    with Pool([], "cpu") as pool:
        pool.worker(release).ready()
    assert code(install("1.0")) == ["toy/__init__.py"]


def test_without_an_sdist_a_wheel_for_any_python_and_platform_will_do(index):
    wheel(index.folder, "2.0", tag="cp36-cp36m-win_amd64", files={"toy/optim.py": ""})
    release = take("2.0")
    assert (release.version, code(release)) == ("2.0", ["toy/optim.py"])


def test_a_checkout_is_not_built_either_and_each_module_has_its_own_entry(write, tmp_path):
    write(tmp_path, FILES | {"setup.py": "raise SystemExit(1)"})
    assert code(take(tmp_path)) == ["toy/optim/__init__.py"]
    assert code(take(tmp_path, "toy.models")) == ["toy/models.py"]
    with pytest.raises(BrokenRelease, match=r"has no module toy\.data"):
        take(tmp_path, "toy.data")
