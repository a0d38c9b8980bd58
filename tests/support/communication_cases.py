"""What two ranks do for the tests in tests/train/distributed/. Each case returns what its rank saw."""

import threading
import weakref
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from finetune_engine.contract import events, sizes
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.batcher import Batcher
from finetune_engine.model.ops.kernel import Kernel
from finetune_engine.model.tuning import race
from finetune_engine.model.weights.host_memory import is_placeholder
from finetune_engine.train import checkpoint_writer
from finetune_engine.train.distributed import ddp
from finetune_engine.train.startup.dry_run import memory_dry_run
from finetune_engine.train.startup.loading import load_trainer
from finetune_engine.train.startup.preparation import run_training
from support import gradients


def layers_of(trainer):
    return trainer.model.model.get_decoder().layers


@contextmanager
def spying(owner, name, note):
    """Call `note` with the arguments of each call, and then the real function."""
    real = getattr(owner, name)

    def spy(*arguments, **options):
        note(*arguments, **options)
        return real(*arguments, **options)

    with mock.patch.object(owner, name, spy):
        yield


def log_layers(trainer, log):
    """Log when each layer's MLP runs forward, and when its backward pass begins."""
    for index, layer in enumerate(layers_of(trainer)):

        def on_forward(module, inputs, output, index=index):
            log.append(f"forward {index}")
            if output.requires_grad:
                output.register_hook(lambda _: log.append(f"backward {index}"))

        layer.mlp.register_forward_hook(on_forward)


def ddp_overlap(make_trainer):
    log, buffers, most_buffers = [], [], 0

    def note(tensor, async_op=False, **_):
        if async_op:
            log.append("all-reduce")

    def note_buffer(work, flat, gradients):
        nonlocal most_buffers
        buffers.append(weakref.ref(work))
        most_buffers = max(most_buffers, sum(buffer() is not None for buffer in buffers))

    with mock.patch.object(sizes, "DDP_MIN_BUCKET_ELEMENTS", 1), spying(dist, "all_reduce", note):
        trainer = make_trainer()
        memory_dry_run(trainer)
        at_start_up = list(log)
        log_layers(trainer, log)
        with (
            spying(trainer.strategy, "backward", lambda _, __, is_last: log.append(f"is_last={is_last}")),
            spying(ddp, "_BufferInFlight", note_buffer),
        ):
            result = gradients.of_engine(trainer)
    return {"start-up": at_start_up, "log": log, "gradients": result, "buffers": (most_buffers, len(buffers))}


def ddp_uneven(make_trainer):
    """Rank 0 runs one micro-batch, and rank 1 runs a micro-batch for each of the other examples."""
    with mock.patch.object(sizes, "DDP_MIN_BUCKET_ELEMENTS", 1):
        trainer = make_trainer()

    def micro_batches(batcher, examples):
        own = examples[1:] if batcher.rank else examples[:1]
        for count, example in enumerate(own, 1):
            yield MicroBatch.packed([example], trainer.strategy.device), count == len(own)

    with mock.patch.object(Batcher, "micro_batches", micro_batches):
        return gradients.of_engine(trainer)


def ddp_out_of_memory(make_trainer):
    """Memory runs out late in the last backward pass. A new trainer then takes the fallback, as a new launch would."""
    with mock.patch.object(sizes, "DDP_MIN_BUCKET_ELEMENTS", 1):
        trainer = make_trainer()
    strategy, folder, launched = trainer.strategy, trainer.folder, []

    def fail_once_buckets_have_left(_):
        if launched:
            raise torch.OutOfMemoryError

    trainer.model.model.get_input_embeddings().weight.register_hook(fail_once_buckets_have_left)
    with spying(ddp._Reducer, "launch", lambda *_: launched.append(1)), suppress(torch.OutOfMemoryError):
        run_training(trainer)
    strategy.barrier()
    if strategy.rank == 0:
        folder.apply_oom_fallback(folder.take_oom_fallback())
    strategy.barrier()
    relaunched = load_trainer(folder, folder.read_spec(), strategy, trainer.reporter)
    return {"in flight": len(launched), "gradients": gradients.of_engine(relaunched)}


EXPERTS_BY_STEP = [([0], [1]), ([0, 1], [0, 1]), ([0, 1], [0, 1]), ([], [2])]
"""Each rank's experts in the last micro-batch. No rank ever uses the fourth."""


def ddp_experts(make_trainer):
    """Each expert is a bucket, and its gradient on a rank is that rank's number plus one."""
    trainer = make_trainer()
    strategy = trainer.strategy
    parameters = {name: torch.nn.Parameter(torch.ones(4)) for name in ["trunk", 0, 1, 2, 3]}
    model = SimpleNamespace(trainable_parameters=lambda: parameters, parameters=parameters.values)
    with mock.patch.object(sizes, "DDP_MIN_BUCKET_ELEMENTS", 1):
        strategy.distribute(model, trainer.spec, print)
    steps = []
    for experts in EXPERTS_BY_STEP:
        log = []
        hidden = parameters["trunk"] * 1
        hidden.register_hook(lambda _, log=log: log.append("trunk"))
        loss = hidden.sum() + sum((hidden * parameters[expert]).sum() for expert in experts[strategy.rank])
        with spying(dist, "all_reduce", lambda _, async_op=False, log=log, **__: async_op and log.append("all-reduce")):
            strategy.backward(loss, strategy.rank + 1, is_last=True)
        steps.append(({name: None if p.grad is None else p.grad[0].item() for name, p in parameters.items()}, log))
        for parameter in parameters.values():
            parameter.grad = None
    return steps


def fsdp_order(make_trainer):
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as library

    trainer = make_trainer()
    memory_dry_run(trainer)
    log = []
    log_layers(trainer, log)

    def note(what):
        def log_layer(parameters, *_):
            if ".layers." in (name := parameters[0]._param_fqn):
                log.append(f"{what} {name.split('.layers.')[1][0]}")

        return log_layer

    with spying(library, "foreach_all_gather", note("gather")), spying(library, "foreach_reduce", note("reduce")):
        return {"gradients": gradients.of_engine(trainer), "log": log}


def fsdp_out_of_memory(make_trainer):
    trainer = make_trainer()
    with mock.patch.object(trainer, "train_step", side_effect=torch.OutOfMemoryError), suppress(torch.OutOfMemoryError):
        run_training(trainer)
    trainer.strategy.barrier()


class Broken(Kernel):
    """Changes the output of the first layer's attention, so that a fault strikes in the middle of a pass."""

    def __init__(self, name, change):
        self.name, self.change = name, change

    def applies_to(self, model, device, dtype):
        return True

    @contextmanager
    def installed(self, model):
        with ExitStack() as hooks:
            for layer in model.get_decoder().layers:
                hook = layer.self_attn.o_proj.register_forward_hook(lambda one, _, output: self.change(one, output))
                hooks.enter_context(hook)
            yield


def raise_in_forward(module, output):
    raise ArithmeticError("forward")


def raise_in_backward(module, output):
    output.register_hook(lambda _: 1 / 0)


def spoil_one_shard(module, output):
    """Only the first row of one weight's gradient is wrong, and rank 0 alone holds that row."""
    weight = next(parameter for parameter in module.parameters() if parameter.requires_grad)
    extra = weight[0].sum() * 100
    return output + (extra - extra.detach()) * output.detach()


def raise_in_forward_on_rank_1(module, output):
    if dist.get_rank() == 1:
        raise torch.OutOfMemoryError


def raise_in_backward_on_rank_0(module, output):
    if dist.get_rank() == 0:
        output.register_hook(lambda _: [].pop())


def broken_kernels(make_trainer):
    """Train after a race of broken kernels. The last one raises, so no later trial tidies up."""
    changes = [raise_in_backward, spoil_one_shard, raise_in_forward]
    changes += [raise_in_backward_on_rank_0, raise_in_forward_on_rank_1]
    with mock.patch.object(race, "KERNEL_GROUPS", [[Broken(f.__name__, f)] for f in changes]):
        return three_steps(make_trainer)


def three_steps(make_trainer):
    trainer = make_trainer()
    steps = [trainer.train_step(step) for step in (1, 2, 3)]
    return [(step.loss, step.grad_norm) for step in steps]


def held_checkpoint(make_trainer):
    """Rank 1's writer starts on step 2's checkpoint only after step 4, while both main threads use collectives."""
    trainer = make_trainer()
    release, seen = threading.Event(), {}

    def hold(*_):
        if trainer.strategy.rank == 1:
            assert threading.current_thread() is not threading.main_thread()
            assert release.wait(120)

    def on_event(event):
        if isinstance(event, events.Step) and event.step == 2:
            weights = trainer.optimizer.parameters.items()
            seen["weights"] = {name: weight.detach().full_tensor().clone() for name, weight in weights}
            trainer.strategy.barrier()
            if trainer.strategy.rank == 0:
                trainer.folder.request("save")
        if isinstance(event, events.Step) and event.step == 4:
            seen["while held"] = trainer.folder.checkpoints()
            trainer.strategy.barrier()
            release.set()

    with spying(checkpoint_writer, "write_files", hold), spying(trainer.reporter, "emit", on_event):
        run_training(trainer)
    return seen


def pipeline_trace(make_trainer):
    """Each step's passes on this rank, in order, as ("forward" or "backward", the micro-batch's tokens)."""
    trainer = make_trainer()
    own = [layers_of(trainer)[number] for number in trainer.model.split.own_layers]
    steps = []

    def on_forward(module, inputs, output):
        steps[-1].append(("forward", output.shape[1]))
        output.register_hook(lambda gradient: steps[-1].append(("backward", gradient.shape[1])))

    own[0].mlp.register_forward_hook(on_forward)
    for step in range(1, trainer.total_steps + 1):
        steps.append([])
        trainer.train_step(step)
    return {"layers": len(own), "steps": steps}


def pipeline_weights(make_trainer):
    """The weights that this rank holds after three steps."""
    trainer = make_trainer()
    for step in (1, 2, 3):
        trainer.train_step(step)
    return {name: one.detach() for name, one in trainer.model.model.named_parameters() if not is_placeholder(one)}


def pipeline_broken_kernels(make_trainer):
    changes = [raise_in_backward, raise_in_forward, raise_in_backward_on_rank_0, raise_in_forward_on_rank_1]
    with mock.patch.object(race, "KERNEL_GROUPS", [[Broken(f.__name__, f)] for f in changes]):
        return three_steps(make_trainer)
