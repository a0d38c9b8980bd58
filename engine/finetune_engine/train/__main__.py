"""The engine's entry point: `python -m finetune_engine.train RUN cpu|cuda|hpu`, alone or under `accelerate launch`."""

import contextlib
import faulthandler
import os
import signal
import sys

from finetune_engine.contract import events
from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware.installation import explain_broken_installation, hide_outdated_libraries
from finetune_engine.train.distributed.watchdogs import exit_when_the_run_fails
from finetune_engine.util.processes import block_hub_kernels, collect_garbage_rarely, hide_bitsandbytes, hide_scipy


def main() -> None:
    folder = RunFolder.open(sys.argv[1])
    kind = sys.argv[2]
    is_one_of_several = "LOCAL_RANK" in os.environ
    if is_one_of_several:  # Signals keep their default handlers, since torchrun ends the ranks with them if one dies.
        exit_when_the_run_fails(folder)
    else:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: folder.request_stop())

    faulthandler.enable()  # After a segmentation fault, the log then shows which call caused it.
    collect_garbage_rarely()
    block_hub_kernels()
    hide_outdated_libraries()
    with contextlib.suppress(FinetuneError):  # `train` reads the spec again, and records what is wrong with it.
        spec = folder.read_spec()
        if not spec.needs_bitsandbytes:
            hide_bitsandbytes()
        if not (spec.trust_remote_code or spec.is_encoder):  # A model's own code may use it, and heads do.
            hide_scipy()
    try:
        from finetune_engine.train.process import train  # This takes seconds, and depends on the calls above.
    except Exception as error:
        if broken := explain_broken_installation(error):
            folder.emit(events.Error.of(broken))  # The supervisor records the end.
        raise
    if sys.modules.get("scipy", True) is None:  # Hiding it has done its work, and the significance tests need it.
        del sys.modules["scipy"]
        hide_outdated_libraries()

    status = train(folder, kind).status
    # A lone engine has recorded its failure, so it needs no exit status.
    if is_one_of_several:
        # In an orderly exit, a failed rank would wait for the others, and gloo's threads sometimes abort a sound one.
        os._exit(1 if status == "failed" else 0)


if __name__ == "__main__":
    main()
