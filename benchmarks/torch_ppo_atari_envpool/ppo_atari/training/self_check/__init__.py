"""Checking an engine against plain PyTorch on the CPU. Start with check.py."""
