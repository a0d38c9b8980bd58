"""Runs the full check in its own process. It writes the worker protocol's responses, and ends when stdin closes."""

import os
import signal
import sys
import threading
from concurrent.futures import Future

from finetune_engine.contract.errors import INTERRUPTED, FinetuneError
from finetune_engine.hardware import Machine, detect
from finetune_engine.runs.doctor.report import write_report
from finetune_engine.runs.doctor.scratch import ENDING_SIGNALS, scratch_folder
from finetune_engine.runs.doctor.steps import Steps
from finetune_engine.worker.protocol import Response

_DETECTION_SECONDS = 120


def main() -> None:
    for signal_number in ENDING_SIGNALS:
        signal.signal(signal_number, lambda *_: sys.exit(INTERRUPTED))  # Unwinds, which cleans up.
    threading.Thread(target=_end_with_the_front_end, daemon=True).start()
    try:
        machine = _detect_in_time()
        with scratch_folder() as scratch:
            steps = Steps(machine, scratch, lambda *update: _send(Response(kind="progress", value=update)))
            steps.run_all()
        _send(Response(kind="result", value=write_report(machine, steps.findings, steps.logs)))
    except FinetuneError as error:
        _send(Response.of_error(error))


def _detect_in_time() -> Machine:
    """Detect the machine on a thread, because no signal interrupts a call into a driver that hangs."""
    detected: Future[Machine] = Future()

    def look() -> None:
        try:
            detected.set_result(detect())
        except Exception as error:
            detected.set_exception(error)

    threading.Thread(target=look, daemon=True).start()
    try:
        return detected.result(_DETECTION_SECONDS)
    except TimeoutError:
        cause = f"Listing the devices did not end within {_DETECTION_SECONDS} seconds."
        raise FinetuneError("The driver does not answer", cause, "Restart the machine.") from None


def _send(response: Response) -> None:
    sys.stdout.buffer.write(response.model_dump_json().encode() + b"\n")
    sys.stdout.buffer.flush()


def _end_with_the_front_end() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever sent, so this returns when the pipe is closed.
    main_thread = threading.main_thread().ident
    assert main_thread is not None
    signal.pthread_kill(main_thread, signal.SIGTERM)


if __name__ == "__main__":
    main()
