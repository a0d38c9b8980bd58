"""Counts one Llama layer's kernel launches, and the bytes that it keeps for backward, here and in release 4fd690f.

It needs no GPU. Each version runs its own code for an Ampere GPU in bf16, in a process of its own, on tensors that are
allocated but never computed. A layer's cost is a three-layer model's less a two-layer model's, for the first
micro-batch of a step. The layer is not checkpointed. It is counted with and without selective recomputation, which both
versions use on a GPU only when other layers are checkpointed. `launch_counter.py` says what counts as a launch.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TypedDict
from unittest import mock

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table

from launch_counter import LaunchCounter

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "4fd690f"
METHODS = ("lora", "qlora", "full")
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LENGTHS = (44, 58, 71, 83, 96, 110, 126, 143, 163, 186, 215, 252, 301, 374, 498, 790)
"""The examples of the micro-batch. As in instruction data, most are short and a few are long."""
VOCABULARY = 64
"""The embedding and the head cancel out, so they may be small."""
CPU = torch.device("cpu")

Examples = list[tuple[NDArray[np.int64], NDArray[np.int64]]]
Forward = Callable[[], contextlib.AbstractContextManager[torch.Tensor]]
"""Runs the forward pass, and gives the loss in a context within which the backward pass must run."""


class Cost(TypedDict):
    launches: dict[str, int]
    """By operator or Triton kernel."""
    kept_bytes: int


def released_forward(model: transformers.PreTrainedModel, method: str, examples: Examples, recomputes: bool) -> Forward:
    """Set a model up as the release does on a GPU."""
    from finetune_engine.spec import Spec
    from finetune_engine.train.forward import inputs
    from finetune_engine.train.forward.lora import fuse_adapters
    from finetune_engine.train.forward.loss import SummedLoss
    from finetune_engine.train.model import with_adapter

    spec = Spec(model="llama", data="none", method=method)
    if method != "full":
        model = with_adapter(model, spec, [])
        fuse_adapters(model)
    summed_loss = SummedLoss(model, torch.bfloat16).train()
    summed_loss.take("packed")
    summed_loss.remakes = recomputes
    with mock.patch.dict(inputs._FREE_AREA, cpu=inputs._FREE_AREA["cuda"]):  # A GPU makes fewer attention calls.
        batch = inputs.MicroBatch.packed(examples, CPU)
    return lambda: contextlib.nullcontext(summed_loss(batch))


def current_forward(
    model: transformers.PreTrainedModel, method: str, examples: Examples, recomputes: bool, *, with_kernels: bool
) -> Forward:
    """Set a model up as this version does on a GPU: once the kernels have won their races, or with `kernels=off`."""
    from finetune_engine.contract.example import Example
    from finetune_engine.contract.spec import Spec
    from finetune_engine.hardware.backends.cpu import CPU_CAPABILITIES
    from finetune_engine.hardware.backends.cuda import Cuda
    from finetune_engine.model.base import ForwardMode
    from finetune_engine.model.batch import MicroBatch
    from finetune_engine.model.causal_lm import CausalLM
    from finetune_engine.model.loading.lora import add_new_adapter
    from finetune_engine.model.ops.gated_activation import FusedGatedActivation
    from finetune_engine.model.ops.rms_norm import FusedRmsNorm
    from finetune_engine.model.ops.rotary import FusedRotary
    from finetune_engine.model.ops.varlen_attention import FLASH_ATTENTION

    if method != "full":
        model = add_new_adapter(model, Spec(model="llama", data="none", method=method), [])
    causal_lm = CausalLM(model, torch.bfloat16).train()
    with torch.no_grad():  # As the start-up probe does. It shows which projections share an input.
        causal_lm.logits(MicroBatch.padded([Example(*examples[0])], CPU))
    kernels = (FLASH_ATTENTION, FusedRmsNorm(), FusedRotary(), FusedGatedActivation())
    fuses_lora = with_kernels and method != "full"
    causal_lm.set_forward_mode(ForwardMode("packed", fuses_lora, recomputes, kernels if with_kernels else ()))
    batch = MicroBatch.packed([Example(*pair) for pair in examples], CPU)
    call_overhead = {"attention_call_pairs": Cuda().capabilities().attention_call_pairs}

    @contextlib.contextmanager
    def forward() -> Iterator[torch.Tensor]:
        # With a GPU's overhead per call, examples are bucketed into as few attention calls as they would be there.
        with mock.patch.dict(vars(CPU_CAPABILITIES), call_overhead), causal_lm.fused_lora.casting_once():
            yield causal_lm.token_logprobs(batch, torch.ones(batch.labels.shape)).sum()

    return forward


def build_llama(layers: int, is_4_bit: bool) -> transformers.PreTrainedModel:
    """Return a model with Llama-3-8B's layers in bf16, or in NF4 with quantised scales, which is QLoRA's default."""
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=VOCABULARY, **LLAMA_8B)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if is_4_bit:
        from bitsandbytes.nn import Linear4bit

        for parent in list(model.model.layers.modules()):
            for name, child in parent.named_children():
                if isinstance(child, torch.nn.Linear):
                    layer = Linear4bit(child.in_features, child.out_features, False, torch.bfloat16, quant_type="nf4")
                    layer.weight.data = child.weight.data
                    layer.support_avx512bf16_for_cpu = False
                    setattr(parent, name, layer.to(CPU))
        model.is_loaded_in_4bit = True
    return model


def model_cost(path: str, method: str, recomputes: bool, layers: int) -> Cost:
    """Return the cost of one forward and backward pass through a whole model."""
    examples = [(np.full(length, token), np.full(length, token)) for token, length in enumerate(LENGTHS)]
    with LaunchCounter() as counter:
        model = build_llama(layers, is_4_bit=method == "qlora")
        set_up = released_forward if path == "released" else partial(current_forward, with_kernels=path == "tuned")
        forward = set_up(model, method, examples, recomputes)
        with forward() as loss:  # What is set up once, at the first pass, is not counted.
            loss.backward()
        del loss
        model.zero_grad()
        counter.reset()
        with forward() as loss:
            kept_bytes = counter.live_bytes()
            loss.backward()
    return Cost(launches=counter.launches, kept_bytes=kept_bytes)


def layer_cost(path: str, method: str, recomputes: bool) -> Cost:
    """Return what one more layer costs. The first layer costs less, since under LoRA its input needs no gradient."""
    shallow, deep = (model_cost(path, method, recomputes, layers) for layers in (2, 3))
    launches = Counter(deep["launches"]) - Counter(shallow["launches"])
    return Cost(launches=dict(launches.most_common()), kept_bytes=deep["kept_bytes"] - shallow["kept_bytes"])


def measure_in(source: Path, path: str, methods: list[str]) -> dict[str, Cost]:
    """Return a layer's cost in each case, from a process that imports the engine of a source folder."""
    roots = os.pathsep.join(str(source / root) for root in ("engine", "csrc"))
    environment = os.environ | {"PYTHONPATH": roots, "HF_HUB_OFFLINE": "1"}
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, __file__, "--path", path, "--methods", *methods]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    costs: dict[str, Cost] = json.loads(done.stdout.splitlines()[-1])
    return costs


@contextlib.contextmanager
def released_source(folder: Path | None) -> Iterator[Path]:
    """Give the folder that holds the release, which is taken from git unless the user names one."""
    if folder:
        if not (folder / "engine/finetune_engine/train/forward").is_dir():
            sys.exit(f"{folder} does not hold release {RELEASE}. Give a checkout of that commit.")
        yield folder.resolve()
        return
    archive = subprocess.run(["git", "archive", RELEASE, "engine", "csrc"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        sys.exit(f"git cannot find commit {RELEASE}. Fetch the whole history, or give a checkout with --released.")
    with tempfile.TemporaryDirectory() as temporary, tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(temporary, filter="data")
        yield Path(temporary)


def show(released: dict[str, Cost], tuned: dict[str, Cost]) -> None:
    tokens = sum(LENGTHS) - len(LENGTHS)  # An example's last token is only a label.
    title = f"One Llama-3-8B layer, {tokens:,} tokens in {len(LENGTHS)} examples: {RELEASE} → tuned"
    table = Table("Case", "Launches", "Ratio", "MiB kept", "Ratio", title=title)
    for case in released:
        costs = (released[case], tuned[case])
        launches = [sum(cost["launches"].values()) for cost in costs]
        kept_mib = [cost["kept_bytes"] / 2**20 for cost in costs]
        cells = []
        for before, after in (launches, kept_mib):
            cells += [f"{before:.0f} → {after:.0f}", f"{after / before:.3f}"]
        table.add_row(case, *cells)
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--released", type=Path, help=f"a checkout of {RELEASE}; by default it is taken from git")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--json", action="store_true", help="print JSON, which lists the launches by operator")
    parser.add_argument(
        "--path", choices=("released", "tuned", "off"), help="count one path alone, as JSON; `off` is kernels=off"
    )
    arguments = parser.parse_args()
    if arguments.path:
        sys.modules["kernels"] = None  # bitsandbytes would look for a kernel on the Hub.
        costs = {
            method + suffix: layer_cost(arguments.path, method, recomputes)
            for recomputes, suffix in ((False, ""), (True, ", selective recomputation"))
            for method in arguments.methods
        }
        print(json.dumps(costs))
        return
    with released_source(arguments.released) as source:
        released = measure_in(source, "released", arguments.methods)
    tuned = measure_in(ROOT, "tuned", arguments.methods)
    if arguments.json:
        print(json.dumps({"released": released, "tuned": tuned}, indent=2))
    else:
        show(released, tuned)


if __name__ == "__main__":
    main()
