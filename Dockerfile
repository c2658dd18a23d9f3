# A server for NVIDIA GPUs. CUDA comes with torch's wheels, and the driver from the host.
FROM python:3.12-bookworm AS build
COPY . /src
RUN pip wheel --no-deps --wheel-dir /wheels /src

FROM python:3.12-slim-bookworm
# Triton, also under torch.compile, builds its launcher on first use. Python's headers are here.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=gpu
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(ls /wheels/*.whl)[${EXTRAS}]"

# Models, engines, compiled kernels, indexes and uploads all lie under this home.
RUN useradd --create-home --home-dir /data --uid 1000 magus
USER magus
WORKDIR /data
VOLUME /data
# HOME is for `docker run --user`. torch.compile would keep its kernels in /tmp, and so lose them.
ENV HOME=/data TORCHINDUCTOR_CACHE_DIR=/data/.cache/torchinductor
# Where hosts without NVIDIA's toolkit, such as GKE's, mount the driver and run no ldconfig.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# `video` is for DALI's decoder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["magus"]
CMD ["serve", "--host", "0.0.0.0"]
