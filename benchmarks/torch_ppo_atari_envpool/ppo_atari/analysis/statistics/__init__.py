"""Rates and scores over several measurements, and how far they can be off by chance."""
