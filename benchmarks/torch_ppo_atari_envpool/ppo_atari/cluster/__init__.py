"""Measuring a cluster for `accept`: its hosts, and a Slurm job for each."""
