"""From a step's gradients to new weights."""

import math

import torch

from finetune_engine.spec import Spec


class Updater:
    """Unscales and clips the gradients, then steps. Gradients that are not finite change nothing."""

    def __init__(self, parameters: list[torch.nn.Parameter], spec: Spec) -> None:
        self._parameters, self._max_norm = parameters, spec.max_grad_norm or math.inf
        # Norms and biases are not decayed.
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": spec.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW([group for group in groups if group["params"]], fused=True)

    def step(self, learning_rate: float, loss_scale: float) -> float:
        """Returns the gradient norm, unscaled and before clipping."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item() / loss_scale
        if math.isfinite(norm):
            torch._foreach_mul_(gradients, min(1.0, self._max_norm / (norm + 1e-6)) / loss_scale)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def restore(self, parameter: torch.nn.Parameter, state: dict[str, object]) -> None:
        self.optimizer.state[parameter] = {
            key: value.to(parameter.device) if isinstance(value, torch.Tensor) else value
            for key, value in state.items()
        }
