"""Trainable end tokens give peft's own results, without its copy of the whole embedding matrix."""

import copy

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from finetune_engine.model.ops.trainable_tokens import patch_trainable_tokens_forward
from support import tiny

VOCABULARY, HIDDEN = 5000, 64


class CountsMatrixCopies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view and result.numel() == VOCABULARY * HIDDEN:
            self.count += 1
        return result


def loss_and_gradients(model):
    ids = torch.tensor([[3, 7, 11, 7, 4]])
    with CountsMatrixCopies() as copies:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
    return (loss, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}), copies.count


@pytest.mark.parametrize(
    ("architecture", "layer"), [("llama", "lm_head"), ("qwen2", "embed_tokens"), ("gemma2", "embed_tokens")]
)
def test_the_results_are_pefts_with_no_copy_of_the_matrix(architecture, layer):
    config = transformers.AutoConfig.for_model(architecture, vocab_size=VOCABULARY, **tiny.ARCHITECTURES[architecture])
    adapter = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices={layer: [7, 4]})
    reference = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config), adapter)
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    patch_trainable_tokens_forward(ours := copy.deepcopy(reference))

    expected, copies_by_peft = loss_and_gradients(reference)
    got, copies = loss_and_gradients(ours)
    torch.testing.assert_close(got, expected)
    assert copies == 0 < copies_by_peft
    with reference.disable_adapter(), ours.disable_adapter():
        torch.testing.assert_close(ours(torch.tensor([[7, 4]])).logits, reference(torch.tensor([[7, 4]])).logits)
