"""`ppo-atari fleet` and `accept`: which nodes of a cluster pass."""
