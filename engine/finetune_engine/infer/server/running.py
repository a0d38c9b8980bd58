"""Starts and stops the server, which runs on threads of the worker process."""

import contextlib
import ipaddress
import socket
import threading

import uvicorn

from finetune_engine.contract.errors import InputError, summarise
from finetune_engine.contract.inference import ServerReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.infer.chat import tuned_answerer
from finetune_engine.infer.encoder_run import EncoderRun, open_result
from finetune_engine.infer.server.app import Routes
from finetune_engine.infer.server.completions import Completions
from finetune_engine.infer.server.encoder_completions import EncoderCompletions
from finetune_engine.infer.server.scheduler import Scheduler
from finetune_engine.util.progress import Progress

_SECONDS_TO_CLOSE = 3


class RunningServer:
    """Serves a run's model from its construction until `stop`. A port of 0 takes any free one."""

    def __init__(
        self,
        folder: RunFolder,
        host: str,
        port: int,
        api_key: str | None,
        checkpoint: str | None,
        progress: Progress,
        task: str | None = None,
    ) -> None:
        self._scheduler: Scheduler | None
        with contextlib.ExitStack() as stack:
            # The port is taken first, so that a mistake in it shows before the model has loaded.
            listener = stack.enter_context(_listen(host, port, has_key=bool(api_key)))
            models = open_result(folder, checkpoint, progress, task=task)
            completions: Completions | EncoderCompletions
            if isinstance(models, EncoderRun):
                completions, self._scheduler = EncoderCompletions(models), None
            else:
                completions = Completions(tuned_answerer(models, task, progress), folder.path.name)
                self._scheduler = Scheduler(models.tuned())
            self.routes = Routes(completions, self._scheduler, host, api_key)
            config = uvicorn.Config(
                self.routes.app(), log_level="warning", lifespan="off", timeout_graceful_shutdown=_SECONDS_TO_CLOSE
            )
            self._server = uvicorn.Server(config)
            address = f"[{host}]" if ":" in host else host
            url = f"http://{address}:{listener.getsockname()[1]}/v1"
            self.report = ServerReport(url=url, model=folder.path.name, notices=models.notices)
            self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
            self._thread.start()
            self._resources = stack.pop_all()

    def stop(self) -> None:
        """Refuse new requests, end the open ones with an error, and free the port."""
        self._server.should_exit = True
        if self._scheduler:
            self._scheduler.stop()
        self._thread.join()
        self._resources.close()


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    if not has_key and not _is_loopback(host):
        cause = f"On {host or 'every address'}, anyone who can reach this machine could use the model."
        raise InputError("This host needs an API key", cause, "Set FINETUNE_API_KEY or --api-key, or leave out --host.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}", summarise(error), "Choose another port or host.") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
