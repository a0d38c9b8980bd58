"""From a user's settings to a run folder that is ready to start."""

import datetime
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune_engine.contract.errors import InputError, summarise
from finetune_engine.contract.events import Notice
from finetune_engine.contract.reports import no_data, no_weights
from finetune_engine.contract.run_folder import RunFolder, spec_to_yaml
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine
from finetune_engine.hardware.host import detect_host
from finetune_engine.plan.cautions import check_disk
from finetune_engine.plan.forecast import PlanFacts
from finetune_engine.plan.options import Option
from finetune_engine.plan.recommend import Plan, make_plan
from finetune_engine.runs import history
from finetune_engine.runs.launching import check_launchable, plan_launch, write_launch_files
from finetune_engine.util.locations import expand_home
from finetune_engine.util.progress import Progress
from finetune_engine.worker.client import Worker


def make_request(settings: Mapping[str, Any]) -> Spec:
    """Check the user's settings, and make their paths absolute so that the run works from any folder."""
    paths = {key: absolute(settings[key]) for key in ("model", "data", "eval_data") if settings.get(key)}
    return Spec.request({**settings, **paths})


def absolute(name: str) -> str:
    """A path that exists, in full. Anything else may be a Hub id, and stays as it is."""
    return str(path.resolve()) if _exists(path := expand_home(name)) else name


def plan_run(request: Spec, machine: Machine, worker: Worker, progress: Progress) -> Plan:
    model = worker.model_facts(request, progress)
    data = worker.inspect(request.replace({"revision": model.revision}), 0, progress) if request.data else None
    if data:
        data.require_examples()
    return make_plan(request, machine, model, data)


def default_folder(spec: Spec) -> RunFolder:
    words = [Path(spec.model).name, Path(spec.data or "").name.partition(".")[0]]
    name = re.sub(r"[^\w.]+", "-", "-".join(words).lower()).strip("-.")
    return RunFolder.at(Path("runs", f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"))


def check_unused(folder: RunFolder) -> None:
    """A run goes into a new or empty folder only, so that nothing is ever overwritten."""
    path = folder.path
    try:
        holds_run, in_use = folder.spec_file.exists(), path.exists() and (not path.is_dir() or any(path.iterdir()))
    except OSError as error:
        raise unwritable(folder, error) from None
    if holds_run:
        raise InputError(
            "The output folder already holds a run",
            f"There is a run.yaml in {path}.",
            f"Continue it with `finetune-tui resume {path}`, or choose another folder.",
        )
    if in_use:
        raise InputError("The output folder is in use", f"{path} is not an empty folder.", "Choose a new folder.")


def create_run(folder: RunFolder, plan: Plan, option: Option, machine: Machine) -> None:
    check_unused(folder)
    try:
        folder.control_dir.mkdir(parents=True)
        with folder.spec_file.open("x", encoding="utf-8") as file:
            file.write(spec_to_yaml(option.spec, option.choices))
        facts = PlanFacts(model=plan.model, workload=plan.workload, data=option.spec.data, kind=machine.kind)
        folder.plan_file.write_text(facts.model_dump_json(), encoding="utf-8")
        write_launch_files(plan_launch(folder, option.spec, machine))
    except OSError as error:
        raise unwritable(folder, error) from None
    warnings = [*(plan.data.notices() if plan.data else []), *option.warnings]
    if machine.platform and machine.platform.loses(folder.path):
        warnings.append(
            f"{machine.platform.name} keeps only {machine.platform.lasting_folder}, and this run is outside it."
        )
    for warning in warnings:
        folder.emit(Notice(message=warning))
    history.remember(folder)


def check_trainable(folder: RunFolder, plan: Plan, option: Option, machine: Machine) -> None:
    """A plan needs no data, weights or optional package; a run needs them all."""
    if machine.is_imagined:
        next_step = "Save it with `plan --out`, and train that folder on the real box; or plan for this one."
        raise InputError("This plan is for another box", machine.notes[0], next_step)
    check_launchable(option.spec, machine)
    check_disk(machine.model_copy(update={"host": detect_host(folder.path)}), option.host)
    if plan.data is None:
        raise no_data()
    if plan.model.lacks_weights:
        raise no_weights(plan.model.name)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def unwritable(folder: RunFolder, error: OSError) -> InputError:
    return InputError(f"Cannot write to {folder.path}", summarise(error), "Free some space, or choose another folder.")
