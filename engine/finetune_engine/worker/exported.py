"""Uses an exported model as another program would, with transformers alone."""

import torch
import transformers

_MAX_NEW_TOKENS = 16


def reply_from_export(folder: str, prompt: str) -> str:
    """Load a merged export on the CPU, and return its greedy reply."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output_ids = model.generate(**inputs, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False)
    return str(tokenizer.decode(output_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
