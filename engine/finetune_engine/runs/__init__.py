"""Lets front ends plan, create, start, follow and list runs. Heavy work goes to subprocesses."""
