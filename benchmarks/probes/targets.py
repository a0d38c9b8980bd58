"""The large models that must train on small machines. `support.large_models` has their shapes."""

from typing import NamedTuple


class Target(NamedTuple):
    model: str
    tokens: int
    hardware: str

    @property
    def name(self) -> str:
        return f"{self.model}-{self.tokens}-{self.hardware}".lower()


TARGETS = [
    Target("llama3-8b", 512, "1x4GB"),
    Target("neox-20b", 512, "1x8GB"),
    Target("qwen3-8b", 32768, "1xT4"),
    Target("qwen3-8b", 40960, "1xT4"),
    Target("qwen3-30b-a3b", 2048, "1xRTX4090"),
    Target("qwen3-30b-a3b", 2048, "2xT4"),
    Target("gpt-oss-20b", 1024, "1xT4"),
]
