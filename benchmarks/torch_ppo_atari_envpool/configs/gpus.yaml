# One policy on all the GPUs of a node, with 128 envs for each. The rate is their total.
torch_ppo_atari_envpool-gpus:
  inherits: _defaults
  definition: ..
  install_variant: unpinned
  install_group: torch_ppo_atari_envpool
  enabled: true
  weight: 1.0
  tags: [multigpu, rl]
  plan:
    method: njobs
    n: 1
  max_duration: 7200
  validation:  # The CPUs limit this workload, so the GPU is idle for much of the time.
    usage: {gpu_load_threshold: 0, gpu_mem_threshold: 0}
  argv:
    --env-id: Breakout-v5
    --num-envs: 128
    --num-minibatches: 16
    --precision: tf32
    --num-iterations: 33
    --warmup-iterations: 3
    --checkpoint-every: 0
    --probe: true
    --self-check: true
    --no-torch-deterministic: true
