# The default workload. The env count follows the CPUs available to each GPU, and minibatches have
# 256 rows on any machine, so a step is the same work everywhere.
torch_ppo_atari_envpool:
  inherits: _defaults
  definition: .
  install_variant: unpinned
  install_group: torch_ppo_atari_envpool
  enabled: true
  weight: 1.0
  tags: [monogpu, rl]
  plan:
    method: per_gpu
  max_duration: 1800
  validation:  # The CPUs limit this workload, so the GPU is idle for much of the time.
    usage: {gpu_load_threshold: 0, gpu_mem_threshold: 0}
  argv:
    --env-id: Breakout-v5
    --num-steps: 64  # So that two slow cores give 30 rates in about two minutes.
    --num-iterations: 33
    --warmup-iterations: 3
    --checkpoint-every: 0
    --probe: true
    --self-check: true
    --no-torch-deterministic: true
