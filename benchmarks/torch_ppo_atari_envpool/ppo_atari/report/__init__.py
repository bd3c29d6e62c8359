"""Reading finished runs and explaining them. Nothing here imports torch."""
