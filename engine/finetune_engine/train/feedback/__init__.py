"""What a run learns from: demonstrations, preferences or rewards.

Each kind gives the one training loop a step's sequences, with whatever its objective needs of them, and evaluates the
model in its own terms. `base.py` is the interface.
"""

from finetune_engine.contract.spec import Spec
from finetune_engine.train.feedback.base import Feedback
from finetune_engine.train.feedback.demonstrations import Demonstrations
from finetune_engine.train.feedback.preferences import DpoFeedback, KtoFeedback, OrpoFeedback
from finetune_engine.train.feedback.rewards import Rewards


def feedback_class(spec: Spec) -> type[Feedback]:
    classes: dict[str, type[Feedback]] = {
        "sft": Demonstrations,
        "dpo": DpoFeedback,
        "orpo": OrpoFeedback,
        "kto": KtoFeedback,
        "grpo": Rewards,
    }
    return classes[spec.objective]
