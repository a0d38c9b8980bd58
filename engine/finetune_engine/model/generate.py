"""Text generation, for chat, evaluation and the samples shown during training."""

from collections.abc import Callable, Mapping

import torch
from transformers.generation import BaseStreamer

from finetune_engine.contract.chat import Sampling
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.facts import context_length

_MAX_BATCH_ROWS = 64
_GREEDY = Sampling()


def max_context(model: CausalLM) -> int:
    """Return the most tokens that a prompt and its reply may have together."""
    return context_length(model.text_config) or 2**31


@torch.no_grad()
def generate(
    model: CausalLM,
    prompts: list[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    should_stop: Callable[[bool], bool],
    sampling: Sampling = _GREEDY,
    streamer: BaseStreamer | None = None,
) -> list[list[int]]:
    """Return a reply to each prompt, as one batch. A reply that stopped by itself ends with its stop token.

    After every token, `should_stop` is told whether all replies have stopped. It alone ends the generation, so that the
    ranks of an FSDP run can agree on when.
    """
    device = model.device
    prompt_length = max(map(len, prompts))
    left_padded = torch.tensor([[-1] * (prompt_length - len(prompt)) + prompt for prompt in prompts], device=device)
    stop_tensor = torch.tensor(stop_ids, device=device)

    def is_finished(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        have_all_stopped = bool(torch.isin(ids[:, prompt_length:], stop_tensor).any(dim=1).all())
        return torch.full((len(prompts),), should_stop(have_all_stopped), device=device)

    sampling_options = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
    output_ids = model.generate(
        input_ids=left_padded.clamp(min=0),
        attention_mask=(left_padded >= 0).long(),
        max_new_tokens=max_new_tokens,
        stopping_criteria=[is_finished],
        streamer=streamer,
        use_cache=True,
        disable_compile=True,  # On a GPU, transformers compiles a model that has a static cache, which takes minutes.
        synced_gpus=False,
        **(sampling_options if sampling.temperature else {}),
    )
    return [_up_to_first_stop(reply, stop_ids) for reply in output_ids[:, prompt_length:].tolist()]


def generate_in_batches(
    model: CausalLM,
    prompts: Mapping[int, list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    token_budget: int,
    on_progress: Callable[[float], None],
) -> dict[int, list[int]]:
    """Return a greedy reply under each prompt's key. Prompts of similar length share batches of `token_budget`."""
    waiting = sorted(prompts, key=lambda key: (-len(prompts[key]), key))
    replies: dict[int, list[int]] = {}

    def should_stop(have_all_stopped: bool) -> bool:
        on_progress(len(replies) / len(prompts))
        return have_all_stopped

    while waiting:
        longest = len(prompts[waiting[0]])
        reply_room = min(max_new_tokens, max_context(model) - longest)
        keys = waiting[: max(1, min(_MAX_BATCH_ROWS, token_budget // (longest + reply_room)))]
        if reply_room < max_new_tokens:  # The context's end must not cut off the replies to shorter prompts.
            keys = [key for key in keys if len(prompts[key]) == longest]
        try:
            batch_replies = generate(model, [prompts[key] for key in keys], stop_ids, reply_room, should_stop)
        except torch.OutOfMemoryError:
            if len(keys) == 1:
                raise
            token_budget = len(keys) // 2 * (longest + reply_room)
            continue
        replies |= zip(keys, batch_replies, strict=True)
        del waiting[: len(keys)]
    return replies


def _up_to_first_stop(reply: list[int], stop_ids: list[int]) -> list[int]:
    end = next((index + 1 for index, token in enumerate(reply) if token in stop_ids), len(reply))
    return reply[:end]
