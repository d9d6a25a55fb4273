# docker compose run --rm spa-rl spa-rl doctor qwen3-8b-fast
services:
  spa-rl:
    image: spa-rl
    build:
      context: .
      args:
        BASE: ${SPA_BASE:-docker.io/library/python:3.11-slim-bookworm}
        PINS: ${SPA_PINS:-SPA-cuda12.txt}
        USER_ID: ${SPA_USER_ID:-1000}
    init: true
    # NCCL and vLLM exchange tensors through shared memory, and offloading pins RAM.
    shm_size: 32gb
    ulimits:
      memlock: -1
    environment:
      - HF_TOKEN
      - HF_ENDPOINT
      - WANDB_API_KEY
    volumes:
      - models:/workspace/models
      - runs:/workspace/runs
      - ${SPA_DATA:-./data}:/workspace/data:ro
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
  runs:
