"""`ppo-atari sweep`: how many CPUs and envs a GPU needs."""
