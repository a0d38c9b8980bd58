"""What the bundle for an offline GPU machine takes, and what it leaves out."""

import importlib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement


@pytest.fixture
def bundle(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("gpu_bundle")


@pytest.fixture
def target(bundle, tmp_path):
    listing = tmp_path / "installed.txt"
    listing.write_text("torch==2.11.0+cu130\ntransformers==5.17.0\nHuggingface_Hub==1.33.0\n\nrich\nnumpy\n")
    return bundle.Target("3.12", "13.0", bundle.read_installed(listing))


def test_a_wheel_is_bundled_unless_the_machine_is_known_to_meet_the_requirement(target):
    bundled = ["pydantic", "huggingface-hub>=2.4", "rich>=14.2", "transformers>=5.17"]
    left_out = ["huggingface-hub>=1.31", "rich", "torch>=2.10", "numpy>=2.0"]
    assert [text for text in bundled + left_out if target.needs(Requirement(text))] == bundled


@pytest.mark.parametrize("requirement", ["torch>=2.12", "pyarrow"])
def test_a_large_package_that_is_old_or_absent_is_refused(target, requirement):
    with pytest.raises(SystemExit, match=f"needs {requirement}"):
        target.needs(Requirement(requirement))


@pytest.mark.parametrize(("cuda", "kept"), [("13.0", "cuda130"), ("12.9", "cuda128"), ("12.0", "cuda121")])
def test_bitsandbytes_keeps_its_cpu_library_and_the_one_that_it_would_load(bundle, tmp_path, cuda, kept):
    def files(*libraries):
        return ["bitsandbytes/__init__.py", *(f"bitsandbytes/libbitsandbytes_{name}.so" for name in libraries)]

    record = "bitsandbytes-1.dist-info/RECORD"
    names = files("cpu", "cuda118", "cuda121", "cuda128", "cuda130", "cuda132", "rocm70")
    with zipfile.ZipFile(wheel := tmp_path / "bitsandbytes.whl", "w") as archive:
        for name in names:
            archive.writestr(name, name)
        archive.writestr(record, "".join(f"{name},,\n" for name in names))
    bundle.trim_bitsandbytes(wheel, cuda)
    with zipfile.ZipFile(wheel) as archive:
        assert archive.namelist() == [*files("cpu", kept), record]
        assert archive.read(record).decode().split() == [f"{name},," for name in files("cpu", kept)]


def write_wheel(folder, name, version, requires=(), files=()):
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{info}/METADATA", "\n".join([*metadata, *(f"Requires-Dist: {each}" for each in requires)]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        for file in files:
            archive.writestr(file, "")


def test_unsloth_gets_its_own_wheels_only_where_ours_do_not_suit_it(bundle, target, tmp_path, monkeypatch):
    ours, index, peers = tmp_path / "ours", tmp_path / "index", tmp_path / "peers"
    write_wheel(ours, "transformers", "5.27")
    write_wheel(ours, "peft", "0.22")
    requires = ["transformers<=5.17", "peft>=0.18", "torch>=2.4", "diffusers", "fsspec"]
    write_wheel(index, "unsloth", "1", requires, ["unsloth/__init__.py", "studio/app.js"])
    write_wheel(index, "transformers", "5.27")
    # This bound is found only after the newest fsspec has been downloaded.
    write_wheel(index, "transformers", "5.17", ["fsspec<2"])
    write_wheel(index, "fsspec", "1")
    write_wheel(index, "fsspec", "2")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setattr(bundle, "UNSLOTH", ["unsloth==1"])

    bundle.gather_unsloth(target.with_wheels(ours), peers)

    names = sorted(path.name.removesuffix("-py3-none-any.whl") for path in peers.iterdir())
    assert names == ["fsspec-1", "transformers-5.17", "unsloth-1"]
    with zipfile.ZipFile(bundle.wheel_of("unsloth", peers)) as archive:
        assert [name for name in archive.namelist() if "dist-info" not in name] == ["unsloth/__init__.py"]


def test_the_repository_and_subfolders_count_towards_the_limit(bundle, tmp_path):
    (tmp_path / "unsloth").mkdir()
    (tmp_path / "unsloth" / "large.whl").write_bytes(bytes(2**20))
    assert bundle.check_size(tmp_path, limit_mib=64) > 1
    with pytest.raises(SystemExit, match=r"the limit is 1\. .*large\.whl \(1\.0\)"):
        bundle.check_size(tmp_path, limit_mib=1)
