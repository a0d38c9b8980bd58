"""Has the model that is being trained write replies, with the engine behind `predict`, and has them scored."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from finetune_engine.contract.chat import Sampling
from finetune_engine.contract.errors import RewardError
from finetune_engine.contract.objectives import RewardInput
from finetune_engine.data.render import Renderer
from finetune_engine.hardware.device import release_cached_memory
from finetune_engine.infer.generation.engine import create_engine
from finetune_engine.infer.generation.requests import GREEDY, TextRequest
from finetune_engine.infer.rewards.functions import Group
from finetune_engine.infer.rewards.process import RewardProcess
from finetune_engine.infer.rewards.rollouts import Rollout
from finetune_engine.model.causal_lm import ForwardMode
from finetune_engine.model.generate import max_context
from finetune_engine.model.probe import PROBE_TOKENS, Probe
from finetune_engine.train.stepper import Stepper

Prompt = tuple[list[int], RewardInput]


class Sampler:
    """The ranks share the prompts, and each gets all the rollouts. All of them call each method together."""

    def __init__(self, stepper: Stepper, renderer: Renderer, stop_ids: list[int], some_prompt: list[int]) -> None:
        self._stepper = stepper
        self._renderer = renderer
        self._stop_ids = stop_ids
        resume = f"`finetune-tui resume {stepper.reporter.folder.path}`"
        self.reward = RewardProcess(stepper.spec, f"Mend the reward, and {resume}. The steps so far are kept.")
        probe = Probe(stepper.model, stepper.spec, np.array(some_prompt[-PROBE_TOKENS:]), stepper.strategy.all_gather)
        with self._in_mode(ForwardMode()):
            stepper.reporter.notices(probe.choose_for_inference())
            self._path = stepper.model.mode.path

    def reply_room(self, prompt_ids: list[int]) -> int:
        room = max_context(self._stepper.model) - len(prompt_ids)
        return min(self._stepper.spec.max_reply_tokens or room, room)

    def sample(self, prompts: Sequence[Prompt], step: int, total_steps: int) -> list[list[Rollout]]:
        """Return a group for each prompt. A reply's random numbers follow from the step and its place in it."""
        spec = self._stepper.spec
        samplings = [
            [
                Sampling(temperature=1, seed=hash((spec.seed, step, position, member)))
                for member in range(spec.group_size)
            ]
            for position in range(len(prompts))
        ]
        return self._roll_out(prompts, samplings, step - 1, total_steps)

    def answer(self, prompts: Sequence[Prompt], step: int, total_steps: int) -> list[Rollout]:
        """Return the greedy reply to each prompt, after this step."""
        return [one for (one,) in self._roll_out(prompts, [[GREEDY]] * len(prompts), step, total_steps)]

    def _roll_out(
        self, prompts: Sequence[Prompt], samplings: list[list[Sampling]], steps_done: int, total_steps: int
    ) -> list[list[Rollout]]:
        model = self._stepper.model
        strategy = self._stepper.strategy
        requests = {
            position: [TextRequest(ids, self.reply_room(ids), self._stop_ids, one) for one in samplings[position]]
            for position, (ids, _) in enumerate(prompts)
            if position % strategy.world_size == strategy.rank
        }
        with self._in_mode(ForwardMode(self._path, model.mode.fused_lora)), model.fused_lora.casting_once():
            create_engine(model).run([one for group in requests.values() for one in group], lambda _: None)
        release_cached_memory()  # The KV cache is gone, and the backward pass needs other sizes.
        own: dict[int, list[Rollout]] = {}
        failure = None
        try:
            for position, group in requests.items():
                own[position] = self._scored(prompts[position][1], group, steps_done, total_steps)
        except RewardError as error:
            failure = (error.title, error.cause, error.next_step)
        gathered = strategy.all_gather((own, failure))
        if failure := next((failure for _, failure in gathered if failure), None):
            raise RewardError(*failure)
        return [gathered[position % strategy.world_size][0][position] for position in range(len(prompts))]

    def _scored(self, row: RewardInput, group: list[TextRequest], steps_done: int, total_steps: int) -> list[Rollout]:
        reply_ids = [request.reply_ids for request in group]
        replies = [self._renderer.reply_text(ids, self._stop_ids) for ids in reply_ids]
        rewards = self.reward.score(Group(row, replies, reply_ids, steps_done, total_steps))
        return [
            Rollout(request.prompt_ids, request.reply_ids, request.has_stopped, reward)
            for request, reward in zip(group, rewards, strict=True)
        ]

    @contextlib.contextmanager
    def _in_mode(self, mode: ForwardMode) -> Iterator[None]:
        """Run the model as for inference. Training's kernels have been checked only without a KV cache."""
        model = self._stepper.model
        training_mode = model.mode
        model.eval().set_forward_mode(mode)
        try:
            yield
        finally:
            model.train().set_forward_mode(training_mode)
