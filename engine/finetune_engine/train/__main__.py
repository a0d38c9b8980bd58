"""The process that `accelerate launch` starts."""

import signal
import sys

from finetune_engine.folder import RunFolder


def main() -> None:
    folder = RunFolder.open(sys.argv[1])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: folder.request_stop())

    from finetune_engine.train.run import train  # Takes seconds, so it follows the signal handlers.

    train(folder)  # A failure has been recorded in the folder; an exit status would only add the launcher's traceback.


if __name__ == "__main__":
    main()
