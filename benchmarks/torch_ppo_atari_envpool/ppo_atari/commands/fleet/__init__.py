"""`ppo-atari fleet`: which nodes of a cluster pass."""
