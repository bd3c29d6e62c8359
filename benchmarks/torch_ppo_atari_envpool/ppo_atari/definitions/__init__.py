"""Telling whether the algorithm, the optimiser and the network are the ones that were shipped.

Nothing here imports torch, so that a launcher can ask before it starts a process.
"""
