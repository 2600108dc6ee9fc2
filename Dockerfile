# The image of the Helm chart. To add kvcluster to an engine's own image:
#   docker build --build-arg BASE=vllm/vllm-openai:v0.36.0 -t kvcluster-vllm:0.1.0 .
# A base needs bash, and Python 3.11 or newer as python3, with pip.
ARG BASE=python:3.11-slim
FROM ${BASE}

# cuda12 or cuda13, as the base's torch was built. Empty for no GPU.
ARG EXTRAS=cuda13
# The chart's rayVersion.
ARG RAY_VERSION=2.61.0

# For the compiled copy, which pools in host memory use. A base that cannot get gcc does without.
RUN command -v gcc || { apt-get update && apt-get install --yes --no-install-recommends \
        gcc libc6-dev && rm -r /var/lib/apt/lists; } || echo "no gcc, so host copies take numpy"

COPY pyproject.toml README.md LICENSE /usr/src/kvcluster/
COPY kvcluster /usr/src/kvcluster/kvcluster
COPY actors /usr/src/kvcluster/actors
# The project's other pins are left out, so that a base keeps its own torch.
RUN python3 -m pip install --no-cache-dir "ray[default]==${RAY_VERSION}" \
        "/usr/src/kvcluster${EXTRAS:+[$EXTRAS]}" \
    && kvcluster --help >/dev/null

COPY ray_jobs /opt/kvcluster/ray_jobs
COPY benchmarks /opt/kvcluster/benchmarks
COPY configs /opt/kvcluster/configs

# NVIDIA's runtime mounts the driver only for an image that asks. Kubernetes chooses the GPUs.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT []
CMD ["kvcluster", "--help"]
