"""These tests use the product as users get it: built, and installed away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.helpers import cli

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def install(folder, requirement):
    """Install into a new environment, which borrows this one's libraries but not its editable install."""
    venv.create(folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", requirement], check=True)
    next(folder.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_and_chats(tmp_path, model, pairs, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], check=True)
        requirement = next(tmp_path.glob("dist/*.whl"))
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    install(tmp_path / "env", requirement)
    for name in ("engine", "datasets"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")

    script = "from finetune_engine.contract.presets import demo_settings; print(demo_settings()['data'])"
    demo_data = Path(subprocess.check_output([tmp_path / "env/bin/python", "-c", script], text=True).strip())
    assert demo_data.is_relative_to(tmp_path)
    assert demo_data.is_file()
    assert list(tmp_path.glob("env/lib/*/site-packages/finetune_tui/app.tcss"))

    command = [tmp_path / "env/bin/finetune-tui"]
    settings = ["--set", "method=full", "--set", "learning_rate=3e-3", "--set", "max_steps=80"]
    cli("train", "--model", model, "--data", pairs, *settings, "--out", "run", command=command)
    assert cli("chat", "run", "--prompt", "What colour is snow?", command=command).stdout == "white\n"
