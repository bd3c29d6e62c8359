# The workload that the GPU limits: IMPALA's ResNet at width 4. milabench's sizer can fill the GPU.
torch_ppo_atari_envpool-resnet:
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
  argv:
    --env-id: Breakout-v5
    --num-envs: auto_batch(128)
    --num-minibatches: 16
    --network: resnet
    --network-width: 4
    --precision: bf16
    --num-iterations: 33
    --warmup-iterations: 3
    --checkpoint-every: 0
    --probe: true
    --self-check: true
    --no-torch-deterministic: true
