include:
  - benchmarks/torch_ppo_atari_envpool/dev.yaml
