"""Loss scaling, which keeps small fp16 gradients from vanishing."""

from pydantic import BaseModel

_FIRST_SCALE = 2.0**14
_GROWTH_INTERVAL = 200


class LossScaler(BaseModel):
    """Unlike torch's, this one has an overflowed step redone, so that fp16 trains on the same steps as fp32."""

    enabled: bool
    scale: float = 1
    good_steps: int = 0

    @classmethod
    def for_precision(cls, precision: str) -> "LossScaler":
        return cls(enabled=True, scale=_FIRST_SCALE) if precision == "fp16" else cls(enabled=False)

    def back_off(self) -> bool:
        """After an overflow: whether there is a lower scale to try."""
        if self.scale <= 1:
            return False
        self.scale, self.good_steps = self.scale / 2, 0
        return True

    def record_success(self) -> None:
        self.good_steps += 1
        if self.enabled and self.good_steps % _GROWTH_INTERVAL == 0:
            self.scale *= 2
