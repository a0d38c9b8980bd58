"""The process that `accelerate launch` starts: `python -m finetune_engine.train RUN cpu|cuda|hpu`."""

import contextlib
import os
import signal
import sys
from typing import cast

from finetune_engine.contract import events
from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware import DeviceKind
from finetune_engine.hardware.installation import explain_broken_installation, hide_outdated_libraries
from finetune_engine.train.distributed.watchdogs import exit_when_the_run_fails
from finetune_engine.util.imports import block_hub_kernels, collect_garbage_rarely, hide_bitsandbytes


def main() -> None:
    folder, is_one_of_several = RunFolder.open(sys.argv[1]), "LOCAL_RANK" in os.environ
    if is_one_of_several:
        exit_when_the_run_fails(folder)
    else:  # torchrun uses these signals to end the other ranks when one has died.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: folder.request_stop())

    collect_garbage_rarely()
    block_hub_kernels()
    with contextlib.suppress(FinetuneError):  # `train` reads it again, and records what is wrong with it.
        if not folder.read_spec().needs_bitsandbytes:
            hide_bitsandbytes()
    hide_outdated_libraries()
    try:
        from finetune_engine.train.process import train  # Takes seconds, so it follows the above.
    except Exception as error:
        if broken := explain_broken_installation(error):
            folder.emit(events.Error.of(broken))  # The supervisor records the end.
        raise

    status = train(folder, cast(DeviceKind, sys.argv[2])).status
    # A lone engine has recorded its failure, and an exit status would only add the launcher's traceback.
    if is_one_of_several:
        # In an orderly exit, a failed rank would wait for the others, and gloo's threads sometimes abort a sound one.
        os._exit(status == "failed")


if __name__ == "__main__":
    main()
