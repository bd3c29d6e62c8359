# Entries for milabench's own suite. Paste them into config/training.yaml.
# Only the first is scored. To run another, set its `enabled` to true.

_torch_ppo_atari_envpool:
  inherits: _defaults
  definition: ../benchmarks/torch_ppo_atari_envpool
  group: torch_ppo_atari_envpool
  install_group: torch
  in_suite: true  # So milabench clears the GPUs first, as it does for every other pack.
  tags: [rl]
  max_duration: 1800
  validation:  # The CPUs limit this workload, so the GPU is idle for much of the time.
    usage: {gpu_load_threshold: 0, gpu_mem_threshold: 0}
  argv:
    --env-id: Breakout-v5
    --num-iterations: 33
    --warmup-iterations: 3
    --checkpoint-every: 0
    --probe: true
    --self-check: true
    --no-torch-deterministic: true

torch_ppo_atari_envpool-single:
  inherits: _torch_ppo_atari_envpool
  enabled: true
  weight: 1.0
  tags: [monogpu]
  plan:
    method: per_gpu
  argv:
    --num-steps: 64

torch_ppo_atari_envpool-fixed:
  inherits: _torch_ppo_atari_envpool
  enabled: false
  weight: 0.0
  tags: [monogpu]
  plan:
    method: per_gpu
  max_duration: 7200
  argv:
    --num-envs: 128
    --num-minibatches: 16
    --precision: tf32

torch_ppo_atari_envpool-resnet:
  inherits: _torch_ppo_atari_envpool
  enabled: false
  weight: 0.0
  tags: [monogpu]
  plan:
    method: per_gpu
  max_duration: 7200
  validation:
    usage: {gpu_load_threshold: 0.5}
  argv:
    --num-envs: auto_batch(128)
    --num-minibatches: 16
    --network: resnet
    --network-width: 4
    --precision: bf16

torch_ppo_atari_envpool-impala:
  inherits: _torch_ppo_atari_envpool
  enabled: false
  weight: 0.0
  tags: [monogpu]
  plan:
    method: per_gpu
  max_duration: 7200
  argv:
    --algorithm: impala
    --network: resnet
    --num-envs: 128
    --precision: tf32
    --num-iterations: 203

torch_ppo_atari_envpool-gpus:
  inherits: _torch_ppo_atari_envpool
  enabled: false
  weight: 0.0
  tags: [multigpu]
  plan:
    method: njobs
    n: 1
  max_duration: 7200
  argv:
    --num-envs: 128
    --num-minibatches: 16
    --precision: tf32

torch_ppo_atari_envpool-nodes:
  inherits: _torch_ppo_atari_envpool
  enabled: false
  weight: 0.0
  tags: [multinode]
  plan:
    method: njobs
    n: 1
  num_machines: 2
  requires_capabilities:
    - len(nodes) >= ${..num_machines}
  max_duration: 7200
  argv:
    --num-envs: 128
    --num-minibatches: 16
    --precision: tf32
