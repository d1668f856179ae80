# For CUDA. Not built yet: see docs/slurm.md. The torch wheels bring CUDA's libraries, and the host brings the driver.
FROM python:3.12-bookworm

# vLLM pins other versions of torch and transformers, so it has its own environment.
ARG VLLM_VERSION=0.32.0
RUN python -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir "vllm==${VLLM_VERSION}" \
    && ln -s /opt/vllm/bin/vllm /usr/local/bin/vllm

COPY pyproject.toml constraints.txt README.md /opt/ramet/
COPY src /opt/ramet/src
RUN pip install --no-cache-dir -c /opt/ramet/constraints.txt "/opt/ramet[math,reasoning-gym]"

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /runs
ENTRYPOINT ["ramet"]
