# The fixed workload through torch.compile.
torch_ppo_atari_envpool-compiled:
  inherits: _defaults
  definition: ..
  install_variant: unpinned
  install_group: torch_ppo_atari_envpool
  enabled: true
  weight: 1.0
  tags: [monogpu, rl]
  plan:
    method: per_gpu
  max_duration: 7200
  validation:  # The CPUs limit this workload, so the GPU is idle for much of the time.
    usage: {gpu_load_threshold: 0, gpu_mem_threshold: 0}
  argv:
    --env-id: Breakout-v5
    --num-envs: 128
    --num-minibatches: 16
    --precision: tf32
    --compile: true
    --num-iterations: 33
    --warmup-iterations: 3
    --checkpoint-every: 0
    --probe: true
    --self-check: true
    --no-torch-deterministic: true
