# docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
services:
  ullage:
    image: ullage:0.1.0-gpu
    build:
      dockerfile: docker/Dockerfile.gpu
    command:
      - ${MODEL:-Qwen/Qwen3-8B}
      - --drain-seconds=60
      - --device=cuda
      - --tensor-parallel-size=${GPU_COUNT:-1}
    mem_limit: ${MEMORY_LIMIT:-24g}
    shm_size: 4g
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${GPU_COUNT:-1}
              capabilities: [gpu]
