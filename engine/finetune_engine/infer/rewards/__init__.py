"""Scores replies by a run's reward. It runs in a process of its own, so that one which hangs can be stopped."""
