"""The chunked head against torch's log-softmax, for losses that weigh each token in any way."""

from types import SimpleNamespace

import pytest
import torch

from finetune_engine.contract.sizes import LOGITS_PER_CHUNK
from finetune_engine.model.ops.linear_cross_entropy import chunked_logprobs

TOKENS, HIDDEN, VOCABULARY, CHUNK = 23, 8, 50, 5


@pytest.mark.parametrize(
    ("is_head_trained", "knows_weights", "passes"), [(True, True, 1), (False, False, 1), (True, False, 2)]
)
def test_any_weighting_gets_exact_gradients_in_as_few_passes_as_possible(
    monkeypatch, is_head_trained, knows_weights, passes
):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", CHUNK * VOCABULARY)
    torch.manual_seed(0)
    head = torch.nn.Linear(HIDDEN, VOCABULARY).requires_grad_(is_head_trained)
    hidden_states = torch.randn(TOKENS, HIDDEN, requires_grad=True)
    labels = torch.randint(VOCABULARY, (TOKENS,))
    weights = torch.randn(TOKENS)
    inputs = [hidden_states, *(head.parameters() if is_head_trained else [])]
    expected = head(hidden_states).log_softmax(-1)[range(TOKENS), labels]

    chunk_sizes = []
    head.register_forward_pre_hook(lambda _, arguments: chunk_sizes.append(len(arguments[0])))
    config = SimpleNamespace(vocab_size=VOCABULARY)
    got = chunked_logprobs(head, config, hidden_states, labels, weights if knows_weights else None)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(0.3 * (weights * logprobs).sum(), inputs) for logprobs in (got, expected))
    )
    assert (max(chunk_sizes), sum(chunk_sizes)) == (CHUNK, passes * TOKENS)
