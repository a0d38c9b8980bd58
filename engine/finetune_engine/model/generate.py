"""Generation through transformers' `generate`, for samples during training and for models that cannot be packed."""

from collections.abc import Callable

import torch

from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.facts import context_length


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
    choose_tokens: Callable[[torch.Tensor], list[int]] | None = None,
) -> list[list[int]]:
    """Return a reply to each prompt, as one batch. A reply that stopped by itself ends with its stop token.

    After every token, `should_stop` is told whether all replies have stopped. It alone ends the generation, so that the
    ranks of an FSDP run can agree on when. `choose_tokens` picks each row's next token from the logits [rows, vocab].
    Without it, the replies are greedy.
    """
    device = model.device
    prompt_length = max(map(len, prompts))
    left_padded = torch.tensor([[-1] * (prompt_length - len(prompt)) + prompt for prompt in prompts], device=device)
    stop_tensor = torch.tensor(stop_ids, dtype=torch.long, device=device)

    def is_finished(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        have_all_stopped = bool(torch.isin(ids[:, prompt_length:], stop_tensor).any(dim=1).all())
        return torch.full((len(prompts),), should_stop(have_all_stopped), device=device)

    def allow_only_chosen(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        assert choose_tokens is not None
        chosen = torch.tensor(choose_tokens(logits), device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

    output_ids = model.generate(
        input_ids=left_padded.clamp(min=0),
        attention_mask=(left_padded >= 0).long(),
        max_new_tokens=max_new_tokens,
        stopping_criteria=[is_finished],
        logits_processor=[allow_only_chosen] if choose_tokens else [],
        use_cache=True,
        disable_compile=True,  # On a GPU, transformers compiles a model that has a static cache, which takes minutes.
        synced_gpus=False,
    )
    return [_up_to_first_stop(reply, stop_ids) for reply in output_ids[:, prompt_length:].tolist()]


def _up_to_first_stop(reply: list[int], stop_ids: list[int]) -> list[int]:
    end = next((index + 1 for index, token in enumerate(reply) if token in stop_ids), len(reply))
    return reply[:end]
