"""Keeps a fast path that crashes the process, ends its CUDA context or hangs from costing the run.

This is the engine's half. `contract/kernel_faults.py` has what it tells the supervisor, which launches it again.
"""

import contextlib
import faulthandler
import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from finetune_engine.contract.kernel_faults import KernelFault, KernelFaults, KernelsAtWork
from finetune_engine.hardware.device import device_name, synchronize
from finetune_engine.hardware.installation import installed_version
from finetune_engine.model.base import Model
from finetune_engine.model.tuning.probe import Guard
from finetune_engine.model.tuning.race import all_kernels
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.optimizer import FUSED_ADAMW
from finetune_engine.train.telemetry import Reporter
from finetune_engine.util.locations import cache_dir

_LIBRARIES = ("finetune-tui", "torch", "transformers", "peft", "bitsandbytes", "triton", "liger-kernel", "fla-core")
_LEAST_PATIENCE_SECONDS = 300
_PATIENCE_FACTOR = 10
"""A pass has hung once it takes that long, and this many times as long as the slowest pass so far or any build."""


class KernelGuard(Guard):
    """Knows which fast paths are ruled out, and which are at work. All ranks call each method together."""

    def __init__(self, model: Model, strategy: Strategy, reporter: Reporter, planned_step_seconds: float) -> None:
        self._strategy = strategy
        self._reporter = reporter
        self._folder = reporter.folder
        device = [device_name(strategy.device), *map(installed_version, _LIBRARIES)]
        shape = [model.text_config.model_type, [list(parameter.shape) for parameter in model.parameters()]]
        self.setup = hash_of([device, shape])
        """A hash of the device, the libraries' versions and the model's shape."""
        self._device_file = cache_dir() / "faults" / f"{hash_of(device)}.json"
        self._model_file = cache_dir() / "faults" / f"{self.setup}.json"
        files = (self._folder.kernel_faults_file, self._device_file, self._model_file)
        # Rank 0's copies hold for all ranks, since each machine has a cache of its own.
        self._faults, *remembered = strategy.all_gather([KernelFaults.read(f) or KernelFaults() for f in files])[0]
        self._remembered = dict(zip(files[1:], remembered, strict=True))
        self._refused: set[str] = set()
        self._in_use: list[str] = []
        self._at_work: list[str] = []
        self._slowest_seconds = planned_step_seconds
        self._pass_began: float | None = None
        """When the pass that is being watched began, if there is one."""
        # Without a supervisor, nothing would follow the end of a launch that hangs.
        self._stacks = self._folder.hung_stacks_file.open("a") if self._folder.is_locked_by("supervisor") else None
        if self._stacks:
            embedding = model.model.get_input_embeddings()
            embedding.register_forward_pre_hook(lambda *_: self._restart_timer(self._pass_began is not None))

    @property
    def tries_one_by_one(self) -> bool:
        return self._faults.open is not None

    @property
    def failed_work(self) -> KernelFault | None:
        """The last launch's fault, if it came after the trials and its culprit is not known."""
        fault = self._faults.open
        return fault if fault and fault.step is not None else None

    @property
    def culprits(self) -> set[str]:
        """The fast paths that have failed on their own in this run."""
        return {fault.names[0] for fault in self._faults.settled if len(fault.names) == 1}

    def allows(self, name: str) -> bool:
        records = (self._faults, *self._remembered.values())
        faults = [*(fault for record in records for fault in record.settled), *filter(None, [self.failed_work])]
        if is_refused := any(name in fault.names for fault in faults):
            self._refused.add(name)
        return not is_refused

    @contextlib.contextmanager
    def trying(self, names: Sequence[str]) -> Iterator[None]:
        """The note stays if the block raises, for the supervisor to find."""
        self._reporter.progress(f"Trying {', '.join(names)}" if _has_raced(names) else "Checking the fast paths", None)
        self._note(list(names), is_trial=True)
        with self.watching():
            yield
            synchronize(self._strategy.device)  # This raises if an error that was caught has ended the CUDA context.
            self._strategy.barrier()
        self._note(self._in_use, is_trial=False)

    def use(self, names: list[str]) -> None:
        """Note the fast paths that the run trains with."""
        # The optimizer's kernel may be built on only some ranks, and all must agree on whether there is a note.
        self._in_use = list(dict.fromkeys(name for own in self._strategy.all_gather(names) for name in own))
        self._note(self._in_use, is_trial=False)

    def also_use(self, name: str) -> None:
        self.use([*self._in_use, name])

    def settle(self) -> None:
        """End the search for a culprit, since every trial has passed. Give a notice of each fault that has counted."""
        if fault := self._faults.open:
            if self.failed_work:  # No suspect has failed alone, so all stay out.
                self._faults.settled.append(fault)
            else:
                together = f"The engine {fault.what_happened} while trying {', '.join(fault.names)}"
                self._reporter.notice(f"{together}, and started again. Each has now passed alone.")
            self._faults.open = None
            self._write(self._faults, self._folder.kernel_faults_file)

        records = {self._folder.kernel_faults_file: self._faults} | self._remembered
        told: set[str] = set()
        for path, record in records.items():
            for fault in record.settled:
                if left_out := [name for name in fault.names if name in self._refused - told]:
                    self._reporter.notice(_describe(fault, left_out, None if record is self._faults else path))
                    told.update(left_out)

    def confirm_faults(self, step: float) -> None:
        """Remember the faults that the run has come past with this sound step, so that later runs skip them.

        A fault outside a trial may have had any cause, so it counts only at the run's end, which is step infinity.
        """
        for fault in self._faults.settled:
            if fault.is_confirmed or step < ((fault.step or 0) if fault.was_tried else math.inf):
                continue
            fault.is_confirmed = True
            self._write(self._faults, self._folder.kernel_faults_file)
            # Only a kernel's own failure says something of other models.
            is_alone = fault.was_tried and len(fault.names) == 1
            is_a_kernel = is_alone and (_has_raced(fault.names) or fault.names == [FUSED_ADAMW])
            path = self._device_file if is_a_kernel else self._model_file
            with contextlib.suppress(OSError):  # Without a cache, a later run only has to start twice as well.
                path.parent.mkdir(parents=True, exist_ok=True)
                earlier = KernelFaults.read(path) or KernelFaults()
                self._write(KernelFaults(settled=[*earlier.settled, fault]), path)

    @contextlib.contextmanager
    def watching(self, is_watching: bool = True) -> Iterator[None]:
        """End this process if one of the model's passes in the block hangs while a fast path is at work.

        Within such a block, `watching(False)` is for work that is not the model's, and may take any time.
        """
        was_watching = self._pass_began is not None
        self._restart_timer(is_watching)
        try:
            yield
        finally:
            self._restart_timer(was_watching)

    def _restart_timer(self, is_watching: bool) -> None:
        """faulthandler's timer needs no interpreter lock, so it also ends a call that never returns to Python."""
        now = time.monotonic()
        if self._pass_began is not None:
            self._slowest_seconds = max(self._slowest_seconds, now - self._pass_began)
        self._pass_began = now if is_watching else None
        if self._stacks and is_watching and self._at_work:
            builds = (kernel.set_up_seconds for kernel in all_kernels() if kernel.name in self._at_work)
            patience = _LEAST_PATIENCE_SECONDS + _PATIENCE_FACTOR * max([self._slowest_seconds, *builds])
            faulthandler.dump_traceback_later(patience, exit=True, file=self._stacks)
        elif self._stacks:
            faulthandler.cancel_dump_traceback_later()

    def _note(self, names: list[str], is_trial: bool) -> None:
        """No rank goes on before the note is written."""
        if not (names or self._at_work):
            return
        self._at_work = names
        if names:
            note = KernelsAtWork(names=names, is_trial=is_trial, has_raced_kernels=_has_raced(names))
            self._write(note, self._folder.kernels_marker)
        elif self._strategy.rank == 0:
            self._folder.kernels_marker.unlink(missing_ok=True)
        self._strategy.barrier()

    def _write(self, record: KernelFaults | KernelsAtWork, path: Path) -> None:
        if self._strategy.rank == 0:
            record.write(path)


def _describe(fault: KernelFault, names: list[str], remembered_in: Path | None) -> str:
    without = f"The run goes without {', '.join(names)}"
    if remembered_in:
        earlier = f"since with that an earlier run's engine {fault.what_happened}"
        return f"{without}, {earlier}. To try it again, delete {remembered_in}."
    when = f" at step {fault.step:,}" if fault.step else ""
    unknown = " None of them fails alone." if len(fault.names) > 1 else ""
    return f"{without}, since with that the engine {fault.what_happened}{when}, and was started again.{unknown}"


def _has_raced(names: Sequence[str]) -> bool:
    return any(kernel.name in names for kernel in all_kernels())


def hash_of(facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())
