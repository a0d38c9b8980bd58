"""Gather the wheels that an offline GPU machine lacks, and print the commands to run there.

The machine is taken to be x86-64 Linux. benchmarks/README.md has the details.
"""

import argparse
import email
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_IMAGE = Path(__file__).with_name("cuda13_image.txt")
MIB = 2**20
LIMIT_MIB = 56
ALWAYS_BUNDLED = frozenset({"transformers", "peft", "accelerate", "bitsandbytes", "liger-kernel", "trl"})
"""The packages whose pinned versions are under test, whichever ones the machine has."""
NEVER_BUNDLED = {"torch", "triton", "numpy", "pandas", "pyarrow"}
"""The packages that are too large to copy."""
ONLY_FOR_DOWNLOADS = {"hf-xet", "hf-transfer", "kernels"}
"""The packages that a machine with no network never imports."""
ONLY_FOR_USING_A_MODEL = {
    "jsonschema",
    "llguidance",
    "math-verify",
    "py3langid",
    "sacrebleu",
    "scikit-learn",
    "scipy",
    "starlette",
    "uvicorn",
}
"""The packages of `eval`, `predict`, `serve` and rewards that use no GPU, and for which the bundle has no room."""
ONLY_FOR_DOCUMENTS = {
    "beautifulsoup4",
    "cryptography",
    "lxml",
    "mammoth",
    "markdownify",
    "mathml-to-latex",
    "officemath2latex",
    "pypdf",
}
"""The readers of PDF, Word and HTML files, which no probe opens."""
UNSLOTH = ["unsloth==2026.10.9", "unsloth-zoo==2026.12.13"]
"""The versions that benchmarks/probes/peers.py was checked against."""
UNUSED_BY_UNSLOTH = {"diffusers", "json5", "structlog", "torchao", "torchvision", "tyro", "xformers"}
"""Requirements that training a text model does without. xformers' wheel loads with only one CUDA version."""
PLATFORMS = [*(f"manylinux_2_{minor}_x86_64" for minor in range(28, 16, -1)), "manylinux2014_x86_64"]
"""pip matches these tags exactly. The newest is torch's own."""


@dataclass(frozen=True)
class Target:
    python: str
    cuda: str
    installed: dict[str, str | None]
    """The version of each package that is there, or None where only its name is known."""
    always_bundled: frozenset[str] = ALWAYS_BUNDLED

    def needs(self, requirement: Requirement) -> bool:
        """Return whether a wheel must be bundled. A package of unknown version meets only an unbounded requirement."""
        name = canonicalize_name(requirement.name)
        version = self.installed.get(name)
        is_usable = name in self.installed and (version is None or requirement.specifier.contains(version, True))
        if name in NEVER_BUNDLED:
            if not is_usable:
                sys.exit(f"The machine needs {requirement}, which is too large to bundle. Install it, and list it.")
            return False
        return name in self.always_bundled or not is_usable or (version is None and bool(requirement.specifier))

    def applies(self, requirement: Requirement, extras: set[str]) -> bool:
        """Return whether a requirement's marker holds on the machine, given the extras that were asked for."""
        environment = {"python_version": self.python, "python_full_version": f"{self.python}.0"}
        environment |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
        marker = requirement.marker
        return marker is None or any(marker.evaluate(environment | {"extra": extra}) for extra in ("", *extras))


def read_installed(path: Path) -> dict[str, str | None]:
    """Read a list of packages, with `name==version` or a bare name on each line."""
    installed: dict[str, str | None] = {}
    for line in path.read_text().splitlines():
        if not (text := line.partition("#")[0].strip()):
            continue
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            sys.exit(f"{path} has the line {line!r}. Write it with `python3 -m pip list --format=freeze`.")
        versions = [each.version for each in requirement.specifier if each.operator == "=="]
        installed[canonicalize_name(requirement.name)] = versions[0] if versions else None
    return installed


def pip(*arguments: object) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"`pip {arguments[0]}` failed:\n{done.stderr[-2000:]}")


def _wheel_names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*.whl"))


def _wheels_within(bounds: dict[str, SpecifierSet], folder: Path) -> dict[str, Path]:
    """Return those of a folder's wheels that meet their package's bounds, by the packages' names."""
    wheels = {}
    for wheel in _wheel_names(folder):
        name, version, *_ = parse_wheel_filename(wheel)
        if name in bounds and bounds[name].contains(version, prereleases=True):
            wheels[name] = folder / wheel
    return wheels


def wheel_of(name: str, folder: Path) -> Path:
    (wheel,) = (each for each in _wheel_names(folder) if parse_wheel_filename(each)[0] == canonicalize_name(name))
    return folder / wheel


def requirements_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        path = min((name for name in archive.namelist() if name.endswith(".dist-info/METADATA")), key=len)
        metadata = email.message_from_string(archive.read(path).decode())
    return [Requirement(line) for line in metadata.get_all("Requires-Dist", [])]


def download_missing(
    target: Target,
    wanted: Iterable[str],
    folder: Path,
    left_out: Collection[str],
    pip_options: Iterable[object] = (),
    preferred: Path | None = None,
) -> None:
    """Put a wheel into a new folder for every direct or indirect requirement that the machine does not meet.

    A suitable wheel in the `preferred` folder is copied, and the others are downloaded.
    pip's own resolver is of no use here, since it cannot be told what another machine has installed.
    """
    folder.mkdir()
    options = ["--no-deps", "--only-binary=:all:", "--python-version", target.python, "--dest", folder, *pip_options]
    options += [f"--platform={tag}" for tag in PLATFORMS]
    bounds: dict[str, SpecifierSet] = {}
    visited: set[Requirement] = set()
    pending = [each for each in map(Requirement, wanted) if target.applies(each, set())]
    while pending := [each for each in pending if canonicalize_name(each.name) not in left_out]:
        visited.update(pending)
        for each in pending:
            name = canonicalize_name(each.name)
            bounds[name] = bounds.get(name, SpecifierSet()) & each.specifier
        present = _wheels_within(bounds, folder)
        for wheel in set(folder.iterdir()) - set(present.values()):
            wheel.unlink()  # A requirement that was found later rules this version out.
        # A package that is there may lack its extras' requirements, and only its wheel lists those.
        missing = [each for each in pending if target.needs(each) or each.extras]
        new = {canonicalize_name(each.name) for each in missing} - present.keys()
        reusable = _wheels_within(bounds, preferred) if preferred else {}
        for name in new & reusable.keys():
            shutil.copy(reusable[name], folder)
        if names := sorted(new - reusable.keys()):
            pip("download", *options, *(f"{name}{bounds[name]}" for name in names))
        pending = [
            requirement
            for parent in missing
            for requirement in requirements_of(wheel_of(parent.name, folder))
            if target.applies(requirement, parent.extras) and requirement not in visited
        ]


def drop_files(wheel: Path, prefixes: tuple[str, ...]) -> None:
    """Rewrite a wheel without the files whose paths start with one of the prefixes."""
    trimmed = wheel.with_suffix(".trimmed")
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(trimmed, "w", zipfile.ZIP_DEFLATED) as output:
        for entry in source.infolist():
            if entry.filename.startswith(prefixes):
                continue
            content = source.read(entry)
            if entry.filename.endswith(".dist-info/RECORD"):
                lines = content.decode().splitlines(keepends=True)
                content = "".join(line for line in lines if not line.startswith(prefixes)).encode()
            output.writestr(entry, content)
    trimmed.replace(wheel)


def trim_bitsandbytes(wheel: Path, cuda: str) -> None:
    """Rewrite the wheel with only its CPU library, and the CUDA library that bitsandbytes would choose."""
    prefix = "bitsandbytes/libbitsandbytes_"
    major, minor = cuda.split(".")
    with zipfile.ZipFile(wheel) as archive:
        libraries = {name for name in archive.namelist() if name.startswith(prefix)}
    same_major = sorted(name for name in libraries if name.startswith(f"{prefix}cuda{major}"))
    if not same_major:
        sys.exit(f"{wheel.name} has no library for CUDA {major}. Give --cuda the machine's torch.version.cuda.")
    not_newer = [name for name in same_major if name <= f"{prefix}cuda{major}{minor}.so"]
    drop_files(wheel, tuple(libraries - {f"{prefix}cpu.so", not_newer[-1] if not_newer else same_major[0]}))


def gather_ours(target: Target, folder: Path) -> None:
    """Fill a folder with what our engine and TRL need, at the pinned versions."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    left_out = ONLY_FOR_DOWNLOADS | ONLY_FOR_USING_A_MODEL | ONLY_FOR_DOCUMENTS
    download_missing(
        target, [*declared, "fla-core", "trl"], folder, left_out, ["--constraint", ROOT / "constraints.txt"]
    )
    trim_bitsandbytes(wheel_of("bitsandbytes", folder), target.cuda)


def gather_unsloth(target: Target, folder: Path, ours: Path) -> None:
    """Fill a folder with what Unsloth needs, less its web app.

    It requires an older transformers than ours. So it takes the machine's own packages first, and then our wheels.
    """
    machine = replace(target, always_bundled=frozenset())
    download_missing(machine, UNSLOTH, folder, ONLY_FOR_DOWNLOADS | UNUSED_BY_UNSLOTH, preferred=ours)
    if any(folder.glob("unsloth-*.whl")):  # The machine may have it already.
        drop_files(wheel_of("unsloth", folder), ("studio/",))


def merge(sources: Iterable[Path], bundle: Path) -> None:
    """Copy each wheel of some folders once, and list each folder's wheels in a file that is named after it."""
    bundle.mkdir()
    for source in sources:
        shutil.copytree(source, bundle, dirs_exist_ok=True)
        (bundle / f"{source.name}.txt").write_text("".join(f"{name}\n" for name in _wheel_names(source)))


def repository_bytes() -> int:
    """Return the size of the files that git tracks or would track."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def check_size(folder: Path, limit_mib: float) -> float:
    """Return the MiB of the wheels and the repository together, or exit if they pass the limit."""
    sizes = {path.name: path.stat().st_size / MIB for path in folder.iterdir()}
    sizes["the repository"] = repository_bytes() / MIB
    total = sum(sizes.values())
    if total > limit_mib:
        largest = ", ".join(f"{name} ({sizes[name]:.1f})" for name in sorted(sizes, key=lambda name: -sizes[name])[:5])
        sys.exit(
            f"The bundle and the repository take {total:.1f} MiB, and the limit is {limit_mib:g}. The largest parts "
            f"are {largest}. List more of the machine's packages with their versions, add --without-unsloth, or "
            "raise --limit-mib."
        )
    return total


def major_minor(text: str) -> str:
    major, minor = map(int, text.split("."))
    return f"{major}.{minor}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--python", type=major_minor, default="3.12", help="The machine's Python.")
    parser.add_argument("--cuda", type=major_minor, default="13.0", help="Its torch.version.cuda.")
    parser.add_argument("--installed", type=Path, default=DEFAULT_IMAGE, help="Its `pip list --format=freeze`.")
    parser.add_argument("--limit-mib", type=float, default=LIMIT_MIB, help="The most that may be copied to it.")
    parser.add_argument("--without-unsloth", action="store_true", help="Leave out Unsloth, whose races are skipped.")
    parser.add_argument("--out", type=Path, default=ROOT / ".gpu-bundle", help="The folder to write, or to replace.")
    parser.add_argument(
        "--results",
        default="gpu-check-results",
        metavar="FOLDER",
        help="Where the printed commands keep their results and logs. The machine's shell expands a variable in it.",
    )
    arguments = parser.parse_args()
    if not arguments.installed.is_file():
        parser.error(f"There is no file {arguments.installed}.")
    out = arguments.out
    if out.is_file() or (out.exists() and not _is_bundle(out)):
        parser.error(f"{out} holds something other than a bundle. Give --out another folder.")
    return arguments


def _is_bundle(folder: Path) -> bool:
    """Return whether a folder is empty or holds an earlier bundle, so that replacing it loses nothing."""
    others = {path.name for path in folder.iterdir() if path.suffix != ".whl"}
    return not any(folder.iterdir()) or {"ours.txt"} <= others <= {"ours.txt", "unsloth.txt"}


def main() -> None:
    arguments = parse_arguments()
    target = Target(arguments.python, arguments.cuda, read_installed(arguments.installed))
    bundle = arguments.out.resolve()
    with tempfile.TemporaryDirectory() as name:
        staged = Path(name)
        gather_ours(target, staged / "ours")
        if not arguments.without_unsloth:
            gather_unsloth(target, staged / "unsloth", staged / "ours")
        merge(list(staged.iterdir()), staged / "bundle")
        total_mib = check_size(staged / "bundle", arguments.limit_mib)
        shutil.rmtree(bundle, ignore_errors=True)
        shutil.copytree(staged / "bundle", bundle)

    shown = bundle.relative_to(ROOT) if bundle.is_relative_to(ROOT) else bundle
    print(f"{shown} holds {len(_wheel_names(bundle))} wheels. With the repository, it takes {total_mib:.1f} MiB.")
    print("Copy both to the machine, and run these in the repository's root:")
    for command, minutes in (("works", 5), ("speed", 10), ("memory", 10)):
        options = f'--bundle "{shown}" --results "{arguments.results}"'
        print(f"  python3 benchmarks/gpu_check.py {command} {options}  # {minutes} minutes at most")


if __name__ == "__main__":
    main()
