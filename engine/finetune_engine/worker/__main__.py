"""The worker's entry point and its end of the pipe."""

import os
import queue
import sys
import threading
import traceback

from finetune_engine.contract.errors import FinetuneError, summarise
from finetune_engine.hardware.installation import explain_broken_installation, hide_outdated_libraries
from finetune_engine.util.imports import block_hub_kernels, collect_garbage_as_usual, collect_garbage_rarely
from finetune_engine.worker.protocol import Request, Response


def main() -> None:
    # Libraries print, so the protocol takes the real stdout and leaves them stderr.
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    one_writer = threading.Lock()

    def send(response: Response) -> None:
        with one_writer:
            responses.write(response.model_dump_json().encode() + b"\n")
            responses.flush()

    requests: queue.Queue[Request] = queue.Queue()
    cancelled = threading.Event()
    threading.Thread(target=_listen, args=(requests, cancelled), daemon=True).start()

    collect_garbage_rarely()
    block_hub_kernels()
    hide_outdated_libraries()
    try:
        from finetune_engine.worker.operations import Operations  # Takes seconds, so it follows the listener.
    except Exception as error:
        traceback.print_exc()
        while requests.get():  # Nothing can be done, so every request gets the reason.
            send(Response.of_error(_explain(error)))

    operations = Operations(send, cancelled)
    while True:
        request = requests.get()
        try:
            send(Response(kind="result", value=getattr(operations, request.operation)(**request.arguments)))
        except FinetuneError as error:
            send(Response.of_error(explain_broken_installation(error) or error))
        except Exception as error:
            traceback.print_exc()
            send(Response.of_error(_explain(error)))
        collect_garbage_as_usual()


def _explain(error: Exception) -> FinetuneError:
    if broken := explain_broken_installation(error):
        return broken
    if type(error).__name__ in ("OutOfMemoryError", "MemoryError"):
        return FinetuneError("Out of memory", summarise(error)[:200], "Close what else uses it, or send less text.")
    return FinetuneError.unexpected(error, "This is a bug in finetune-tui; please report it.")


def _listen(requests: queue.Queue[Request], cancelled: threading.Event) -> None:
    # Not sys.stdin: a thread blocked on that holds a lock which forked children would wait for.
    for line in os.fdopen(os.dup(sys.stdin.fileno()), "rb"):
        request = Request.model_validate_json(line)
        if request.operation == "cancel":
            cancelled.set()
        else:
            cancelled.clear()
            requests.put(request)
    os._exit(0)  # The front end is gone, so whatever is under way has no reader.


if __name__ == "__main__":
    main()
