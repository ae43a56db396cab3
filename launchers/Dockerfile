# Adds preflight to the image that you train with, so that it tests that torch and that NCCL.
#   docker build -f launchers/Dockerfile --build-arg BASE=<your image> -t registry.example.com/train:latest .
ARG BASE=pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
FROM ${BASE}

COPY pyproject.toml README.md LICENSE /tmp/preflight-source/
COPY preflight /tmp/preflight-source/preflight

# pip keeps the image's torch, because preflight asks only for lower bounds.
RUN python -m pip install --no-cache-dir /tmp/preflight-source && rm -rf /tmp/preflight-source
