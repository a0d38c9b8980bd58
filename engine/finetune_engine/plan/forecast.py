"""The facts that a run was planned from, kept in its folder, so that any later settings can be estimated again."""

from typing import Self

from pydantic import BaseModel

from finetune_engine.contract.events import Forecast
from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import DeviceKind, Machine
from finetune_engine.plan.memory import CONTEXT_BYTES, estimate_memory
from finetune_engine.plan.timing import step_seconds
from finetune_engine.plan.workload import Workload
from finetune_engine.util.units import format_bytes


class PlanFacts(BaseModel):
    model: ModelFacts
    workload: Workload
    data: str | None
    kind: DeviceKind | None = None
    """Of the devices that it was planned for."""

    @classmethod
    def read(cls, folder: RunFolder, spec: Spec) -> Self | None:
        """None where they are missing, or where run.yaml has since been given another model or other data."""
        try:
            facts = cls.model_validate_json(folder.plan_file.read_bytes())
        except (OSError, ValueError):
            return None
        return facts if (facts.model.name, facts.data) == (spec.model, spec.data) else None

    def forecast(self, spec: Spec, machine: Machine) -> Forecast:
        workload = self.workload.cut_to(spec.max_length or self.workload.longest)
        # As it will be measured: a card's allocator does not count the context.
        unseen = CONTEXT_BYTES[machine.kind] * (machine.kind == "cuda")
        peak = estimate_memory(spec, self.model, workload, machine.kind).total - unseen
        seconds = step_seconds(spec, self.model, workload, machine.using(spec.devices))
        return Forecast(peak_bytes=peak, capacity_bytes=machine.capacity_bytes(spec.devices), step_seconds=seconds)

    def what_would_fit(self, spec: Spec, kind: DeviceKind) -> str:
        """For a run that is out of memory at its smallest micro-batches."""
        shorter = max(2, self.workload.longest // 2)
        options = {f"max_length={shorter}": (spec, self.workload.cut_to(shorter))}
        for method in {"full": ["lora", "qlora"], "lora": ["qlora"], "qlora": []}[spec.method]:
            options[f"method={method}"] = (spec.replace({"method": method}), self.workload)
        now = estimate_memory(spec, self.model, self.workload, kind).total
        savings = {name: now - estimate_memory(s, self.model, w, kind).total for name, (s, w) in options.items()}
        listed = ", ".join(f"{name} needs {format_bytes(saved)} less" for name, saved in savings.items() if saved > 0)
        return f"It needs about {format_bytes(now)} a device." + f" In a new run, {listed}." * bool(listed)
