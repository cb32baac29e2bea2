"""Selection of a fused operation's implementation by benchmarking each implementation on the user's device.

interface.py defines an operation's interface, selector.py decides when to run a trial and caches its result, trial.py
compares the implementations, and worker.py is the child process that runs one implementation.
"""
