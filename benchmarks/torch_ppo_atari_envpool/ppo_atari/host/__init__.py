"""What the machine has and what this process may use of it. Nothing here imports torch."""
