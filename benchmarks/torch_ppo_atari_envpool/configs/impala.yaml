# IMPALA with the ResNet at width 1: the actor plays while the learner learns.
torch_ppo_atari_envpool-impala:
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
  validation:  # The CPUs may limit this workload, and leave the GPU idle for much of the time.
    usage: {gpu_load_threshold: 0, gpu_mem_threshold: 0}
  argv:
    --env-id: Breakout-v5
    --algorithm: impala
    --network: resnet
    --num-envs: 128
    --precision: tf32
    --num-iterations: 203  # An iteration has only 20 steps of each env.
    --warmup-iterations: 3
    --checkpoint-every: 0
    --probe: true
    --self-check: true
    --no-torch-deterministic: true
