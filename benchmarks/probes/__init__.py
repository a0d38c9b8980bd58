"""The probes of gpu_check.py. `catalog` lists them, and `runner` gives each a process and a time limit."""
