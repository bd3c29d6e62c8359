# The time to the score of Mila's public contest, with the settings that won it.
torch_ppo_atari_envpool-breakout:
  inherits: _defaults
  definition: ..
  install_variant: unpinned
  install_group: torch_ppo_atari_envpool
  enabled: true
  weight: 1.0
  tags: [monogpu, rl]
  plan:
    method: per_gpu
  max_duration: 604800
  voir:
    options:
      stop: 0  # No cap, whatever the suite sets.
  validation:  # The CPUs limit this workload, so the GPU is idle for much of the time.
    usage: {gpu_load_threshold: 0, gpu_mem_threshold: 0}
  argv:
    --env-id: Breakout-v5
    --num-envs: 256
    --num-steps: 32
    --minibatch-size: 256
    --no-anneal-lr: true
    --target-return: 94.683
    --total-timesteps: 10000000
    --precision: tf32
    --warmup-iterations: 3
    --probe: true
    --self-check: true
    --no-torch-deterministic: true
