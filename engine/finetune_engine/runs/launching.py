"""Re-exports names that have moved to `launch`."""

from finetune_engine.runs.launch import check_launchable, plan_launch, start_commands

__all__ = ["check_launchable", "plan_launch", "start_commands"]
