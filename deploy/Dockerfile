# The image of deploy/rayjob.yaml and serve/kuberay.yaml, for CPU and GPU nodes alike.
# In the repository's root: docker build --file deploy/Dockerfile --tag your-registry/mobility:0.5.1 .
FROM python:3.14-slim-trixie

# KubeRay's readiness probes call wget, and osmium's wheel links to the system's libexpat.
# Debian removes old package versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libexpat1 wget && rm -rf /var/lib/apt/lists/*

# Not in a virtual environment: KubeRay may start Ray from a login shell, which resets PATH.
RUN --mount=target=/source,readwrite \
    pip install --no-cache-dir --constraint /source/constraints.txt /source

# Without this file, Ray's head queries the cloud providers' metadata endpoints.
RUN useradd --create-home --uid 1000 mobility && echo '{}' >/home/mobility/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_DATA_USAGE_DISABLED=1 \
    RAY_GRAFANA_HOST=DISABLED \
    PYTHONPATH=/app

COPY jobs /app/jobs
COPY serve /app/serve
USER 1000
WORKDIR /home/mobility

# numba's cache is specific to a CPU, so the kernels target a level that every node has: x86-64-v3 is AVX2 and FMA.
# On ARM, build with --build-arg CPU_NAME=generic.
ARG CPU_NAME=x86-64-v3
ENV NUMBA_CACHE_DIR=/home/mobility/.cache/numba \
    NUMBA_CPU_NAME=$CPU_NAME \
    NUMBA_CPU_FEATURES=""
RUN --network=none --mount=type=tmpfs,target=/tmp \
    --mount=source=deploy/compile_kernels.py,target=/compile_kernels.py \
    python /compile_kernels.py
CMD ["mobility", "--help"]
