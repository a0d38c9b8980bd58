"""What front ends do with runs: plan, create, start, follow and list them. Heavy work goes to subprocesses."""
