model:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  device: cpu
  # A model's thought goes in `reasoning`, and not in `content`.
  reasoning_parser: auto

replicas: 2

resources:
  limits:
    cpu: 4
    memory: 4Gi
cache:
  ephemeralStorage: 2Gi

# With no GPU to wait for, the new pod can start before the old one stops.
rollout:
  maxSurge: 1
  maxUnavailable: 0
