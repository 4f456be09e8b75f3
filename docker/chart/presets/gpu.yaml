# For cards of 24 GB or more.
model:
  model: Qwen/Qwen3-8B
  device: cuda
  # A model's thought goes in `reasoning`, and not in `content`.
  reasoning_parser: auto
  # Also the number of GPUs in each pod. Raise the CPU and memory below with it.
  tensor_parallel_size: 1

resources:
  requests:
    cpu: 4
  limits:
    # Throttling the process that feeds the GPU would stall every stream.
    cpu: null
    memory: 24Gi
sharedMemorySize: 4Gi
cache:
  # The weights are 15.3 GiB. Raise this with the model.
  ephemeralStorage: 20Gi

startupSeconds: 3600

tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
