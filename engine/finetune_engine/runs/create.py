"""Turns a user's settings into a plan, and a plan into a run folder that is ready to start."""

import datetime
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from finetune_engine.commands.inputs import DescribeModel, InspectData, SurveyData
from finetune_engine.contract.errors import InputError
from finetune_engine.contract.events import Notice
from finetune_engine.contract.input_paths import InputPaths, is_present
from finetune_engine.contract.objectives import Reward
from finetune_engine.contract.reports import no_data, no_weights
from finetune_engine.contract.run_folder import ModelMetadata, RunFolder
from finetune_engine.contract.spec import AUTO_MODEL, Spec
from finetune_engine.contract.spec_file import spec_to_yaml
from finetune_engine.contract.trust import TRUST_KEY, model_code, require_trust, trust_own_run
from finetune_engine.hardware import Machine
from finetune_engine.hardware.host import detect_host
from finetune_engine.plan.catalogue import with_chosen_model
from finetune_engine.plan.forecast import PlanFacts
from finetune_engine.plan.recommend import Plan, make_plan
from finetune_engine.plan.search.checks import check_disk
from finetune_engine.plan.search.options import Option
from finetune_engine.runs import history
from finetune_engine.runs.launch import check_launchable, plan_launch
from finetune_engine.util.locations import absolute, expand_home
from finetune_engine.util.progress import Progress
from finetune_engine.worker.client import Worker

_ADAPTER_KEYS = ("lora.rank", "lora.alpha", "lora.targets", "lora.expert_rank")


def make_request(settings: Mapping[str, object]) -> Spec:
    """Check the user's settings, and make their paths absolute so that the run works from any folder."""
    paths: dict[str, object] = {}
    for key in ("model", "data", "eval_data"):
        if value := settings.get(key):
            paths[key] = (
                [absolute(str(one)) for one in value] if isinstance(value, list | tuple) else absolute(str(value))
            )
    request = Spec.request(_with_parent({**settings, **paths}))
    request = request.replace({"candidates": list(map(absolute, request.candidates))})
    request.check_objective()
    if request.reward and (reward := Reward.parse(request.reward)).path:
        if not is_present(expand_home(reward.path)):
            raise InputError("No such file", f"The reward's file {reward.path} does not exist.", "Check its path.")
        request = request.replace({"reward": str(reward._replace(path=absolute(reward.path)))})
    return request


def with_model(request: Spec, machine: Machine, worker: Worker, progress: Progress) -> Spec:
    """Return the request with the planner's choice of a model, unless it names one."""
    if request.model != AUTO_MODEL:
        return request
    if request.data is None:
        raise InputError("No model was given", "The planner chooses one only for some data.", "Add --data, or --model.")
    return with_chosen_model(request, worker.run(SurveyData(request), progress), machine)


def plan_run(request: Spec, machine: Machine, worker: Worker, progress: Progress) -> Plan:
    """Have the worker read the model's config and the data, and plan the run from what it finds."""
    request = with_model(request, machine, worker, progress)
    if request.parent:
        progress("Checking the earlier run's model", None)
        RunFolder.open(request.parent).require_model()
    model = worker.run(DescribeModel(request), progress)
    data = None
    if request.data:
        data = worker.run(InspectData(request.replace({"revision": model.revision}), show=0), progress)
        data.require_examples()
    return make_plan(request, machine, model, data)


def default_folder(spec: Spec) -> RunFolder:
    """Return a folder under ./runs that is named after the model, the data and the time."""
    words = [Path(spec.model).name, *(name.partition(".")[0] for name in spec.source_names[:2])]
    name = re.sub(r"[^\w.]+", "-", "-".join(words).lower()).strip("-.")
    return RunFolder.at(Path("runs", f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"))


@contextmanager
def writing_to(folder: RunFolder) -> Iterator[None]:
    """Turn an `OSError` in the block into the error that says that the folder cannot be written."""
    try:
        yield
    except OSError as error:
        raise folder.unwritable(error) from None


def check_unused(folder: RunFolder) -> None:
    """Raise an error unless the folder is new or empty, so that nothing is ever overwritten."""
    path = folder.path
    with writing_to(folder):
        holds_run = folder.spec_file.exists()
        in_use = path.exists() and (not path.is_dir() or any(path.iterdir()))
    if holds_run:
        raise InputError(
            "The output folder already holds a run",
            f"There is a run.yaml in {path}.",
            f"Continue it with `finetune-tui resume {path}`, or choose another folder.",
        )
    if in_use:
        raise InputError("The output folder is in use", f"{path} is not an empty folder.", "Choose a new folder.")


def create_run(folder: RunFolder, plan: Plan, option: Option, machine: Machine) -> None:
    """Write the run folder for one option of a plan, with the plan's warnings as its first events."""
    check_unused(folder)
    trust_own_run(folder, option.spec)
    with writing_to(folder):
        folder.control_dir.mkdir(parents=True)
        with folder.spec_file.open("x", encoding="utf-8") as file:
            file.write(spec_to_yaml(option.spec, option.choices))
        InputPaths.record(folder.path, option.spec)
        if not option.spec.is_encoder:  # Such a run changes its model as it goes, so nothing can be forecast.
            facts = PlanFacts(model=plan.model, workload=plan.workload, data=option.spec.data, kind=machine.kind)
            facts.learning_rate = option.spec.learning_rate
            facts.step_seconds = facts.forecast(option.spec, machine).step_seconds
            folder.plan_file.write_text(facts.model_dump_json(), encoding="utf-8")
        plan_launch(folder, option.spec, machine).write_files()
    warnings = [*(plan.data.notices() if plan.data else []), *option.warnings]
    if machine.platform and machine.platform.deletes(folder.path):
        warnings.append(
            f"{machine.platform.name} keeps only {machine.platform.lasting_folder}, and this run is outside it."
        )
    for warning in warnings:
        folder.emit(Notice(message=warning))
    history.remember(folder)


def check_trainable(folder: RunFolder, plan: Plan, option: Option, machine: Machine) -> None:
    """Raise an error if the run lacks what a plan can do without: the machine, data, weights, packages or disk."""
    if machine.is_imagined:
        next_step = "Save it with `plan --out`, and train that folder on the real machine; or plan for this one."
        raise InputError("This plan is for another machine", machine.notes[0], next_step)
    check_launchable(option.spec, machine)
    check_disk(machine.model_copy(update={"host": detect_host(folder.path)}), option.host)
    if plan.data is None:
        raise no_data()
    if plan.model.lacks_weights:
        raise no_weights(plan.model.name)


def _with_parent(settings: Mapping[str, object]) -> dict[str, object]:
    """Return the settings as they are, unless their model is a run. Then they name its base, and inherit from it."""
    if settings.get("parent"):
        raise InputError("Invalid setting", "parent is set from the model.", "Give the earlier run as the model.")
    folder = RunFolder.at(str(settings.get("model")))
    if not (settings.get("model") and folder.holds_run()):
        return dict(settings)
    earlier = folder.read_spec()
    if earlier.is_encoder:
        next_step = "Start a new run with both its data and the new data, each as a --data."
        raise InputError(
            "An encoder run is not trained further", "Its head is fitted to all the rows at once.", next_step
        )
    if folder.is_live():
        raise folder.already_running()
    note = ModelMetadata.read(folder.find_model())
    values = earlier.by_key()
    fixed = {key: values[key] for key in ("revision", *(() if earlier.method == "full" else _ADAPTER_KEYS))}
    optional = ["method", "system_prompt", *(k for k in values if k.startswith("template_kwargs."))]
    if earlier.trust_remote_code:
        optional.append("trust_remote_code")
    if earlier.method == "qlora":
        optional += ["quant.bits", "quant.double", "quant.experts"]
    if note.data_format == "text" and settings.get("data") == earlier.data:
        optional.append("max_length")  # The windows that were held out are then the same.
    inherited = {key: values[key] for key in optional if values[key] is not None}
    inherited |= {key: value for key, value in fixed.items() if value is not None}
    combined = {**inherited, **settings, "model": earlier.model, "parent": str(folder.path)}
    request = Spec.request(combined)
    _check_same_weights(request, earlier, fixed, folder)
    if not (TRUST_KEY in settings and request.trust_remote_code):
        require_trust(model_code(folder, earlier))
    return combined


def _check_same_weights(request: Spec, earlier: Spec, fixed: Mapping[str, object], folder: RunFolder) -> None:
    """Raise an error if the request would train other weights than the earlier run did."""
    requested = request.by_key()
    changed = [key for key, value in fixed.items() if requested[key] != value]
    if (request.method == "full") != (earlier.method == "full"):
        changed = ["method"]
    if changed:
        raise InputError(
            "That would not go on from the earlier run",
            f"It keeps the {' and '.join(changed)} of {folder.path.name}.",
            f"Leave that unset. Or run `finetune-tui export {folder.path} --format merged --out FOLDER`, "
            "and give that folder as the model.",
        )
