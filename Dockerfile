# The GPU run's environment, from the pins of the conda environment SPA. docs/container.md is the guide.
# The wheels bring CUDA's libraries, and NVIDIA's container toolkit brings the driver.
# Another base must be Debian or Ubuntu, with Python 3.11 and pip.
ARG BASE=docker.io/library/python:3.11-slim-bookworm
FROM ${BASE}

# Triton and DeepSpeed compile on first use. bubblewrap is the sandbox for code.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ git libgomp1 procps \
    && rm -rf /var/lib/apt/lists/*

# For driver 525 or newer. SPA.txt has CUDA 13, which needs 580.
ARG PINS=SPA-cuda12.txt
COPY requirements/${PINS} /opt/pins.txt
RUN DS_BUILD_OPS=0 pip install --no-cache-dir --requirement /opt/pins.txt

# WebShop's reward needs it. It is no pip package, so it is fetched by spaCy.
ARG TAGGER=en_core_web_lg
RUN if [ -n "${TAGGER}" ]; then PIP_NO_CACHE_DIR=1 python -m spacy download "${TAGGER}"; fi

COPY . /opt/spa-rl
RUN pip install --no-cache-dir --no-deps --editable /opt/spa-rl && pip check

# With the host's user id, files in a mounted folder stay that user's. That id may be root's.
ARG USER_ID=1000
RUN useradd --non-unique --create-home --no-log-init --uid "${USER_ID}" spa \
    && install --directory --owner spa /workspace /workspace/models /workspace/runs /workspace/data
USER ${USER_ID}
WORKDIR /workspace
ENV SPA_WORK=/workspace \
    SPA_STORE=/workspace/models/store \
    SPA_CONDA=none \
    HF_HOME=/workspace/models/huggingface \
    VLLM_CACHE_ROOT=/workspace/models/store/cache/vllm \
    TRITON_CACHE_DIR=/workspace/models/store/cache/triton \
    PYTORCH_ALLOC_CONF=expandable_segments:True
VOLUME ["/workspace/models", "/workspace/runs"]

CMD ["spa-rl", "--help"]
