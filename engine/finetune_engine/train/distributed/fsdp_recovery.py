"""Recovery from a pass that FSDP did not finish. No other module reads FSDP's private state.

torch 2.13 adds `reset_iter_state`, which the earlier versions lack, and which leaves the unsharded gradients in place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

_METHODS_WITH_A_COLLECTIVE = ("unshard", "post_backward")
"""These methods of a parameter group start FSDP's all-gather and its reduce-scatter."""


class _OtherRankFailedError(Exception):
    """Another rank has left the pass, and will join no more of its collectives."""


@contextmanager
def failing_together(root: nn.Module, any_rank: Callable[[bool], bool]) -> Iterator[None]:
    """Run passes that may raise on only some ranks. The others then leave the block early, without an error.

    Before each collective, and once when they leave the block, the ranks tell each other whether any has failed. So no
    rank enters a collective that another will not join. If any has failed, the model is usable again afterwards.
    """

    def unless_a_rank_failed(method: Callable[..., None], *args: object, **kwargs: object) -> None:
        if any_rank(False):
            raise _OtherRankFailedError
        method(*args, **kwargs)

    methods = [(group, name) for group in _parameter_groups(root) for name in _METHODS_WITH_A_COLLECTIVE]
    for group, name in methods:
        setattr(group, name, partial(unless_a_rank_failed, getattr(group, name)))
    has_failed = True
    try:
        yield
    except _OtherRankFailedError:
        pass
    except Exception:
        any_rank(True)
        raise
    else:
        has_failed = any_rank(False)
    finally:
        for group, name in methods:
            delattr(group, name)
        if has_failed:
            abandon_step(root)


def abandon_step(root: nn.Module) -> None:
    """Drop the gradients that are not reduced yet, and shard every weight again. No collective is started.

    After a pass that raised, FSDP would otherwise keep some layers gathered, and skip the next backward pass's end.
    """
    assert isinstance(root, FSDPModule)
    root_state = root._get_fsdp_state()
    if not root_state._is_root:  # The model has never run.
        return
    for parameter in (parameter for group in _parameter_groups(root) for parameter in group.fsdp_params):
        parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):  # A layer that has never run has none.
            parameter._unsharded_param.grad = None
    # FSDP runs this at the end of a backward pass. With no gradients to reduce, it only tidies up.
    root_state._root_post_backward_final_callback()
    root_state._state_ctx.iter_forward_root = None


def _parameter_groups(root: nn.Module) -> list[Any]:
    """Return FSDP's parameter groups, of which each unit with weights of its own has one."""
    states = (module._get_fsdp_state() for module in root.modules() if isinstance(module, FSDPModule))
    return [state._fsdp_param_group for state in states if state._fsdp_param_group]
