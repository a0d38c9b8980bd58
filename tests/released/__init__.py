"""Run folders as a release wrote them, for test_compatibility.py."""
