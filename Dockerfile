# docker build --target cpu -t triptych:cpu .
# docker build --target cuda -t triptych:cuda .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
# The CPU kernels and Triton's are compiled on the machine that runs them. tini reaps the processes of a dead node.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /tmp triptych \
    && install -d -o triptych /cache \
    && pip install --no-cache-dir uv
# Nothing can be written beside the packages at run time, so they are compiled to bytecode here.
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 XDG_CACHE_HOME=/cache
COPY pyproject.toml /src/
ENTRYPOINT ["tini", "--", "triptych"]
CMD ["--help"]

FROM base AS cuda
# torch's wheels bring the CUDA libraries, and NVIDIA's container runtime brings the driver.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 libnuma1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && uv pip install --requirements /src/pyproject.toml --extra vllm
COPY . /src
RUN uv pip install --no-deps /src
# Some clusters, such as GKE's, mount the driver under /usr/local/nvidia instead.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Triton does not read XDG_CACHE_HOME.
ENV TRITON_HOME=/cache
USER 10001

FROM base AS cpu
ARG UV_TORCH_BACKEND=cpu
RUN uv pip install --requirements /src/pyproject.toml
COPY . /src
RUN uv pip install --no-deps /src
USER 10001
