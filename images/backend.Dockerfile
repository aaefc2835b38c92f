# From the repository's root: docker build -f images/backend.Dockerfile -t REGISTRY/cachewall-backend:0.2.0 .
FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/cachewall
COPY . /source
# PyPI's torch brings CUDA's libraries and Triton with it.
RUN /opt/cachewall/bin/pip install --no-cache-dir -c /source/constraints.txt '/source[backend]'

FROM python:3.11-slim-bookworm
# Triton compiles its launchers at start, and torch looks its user up by name.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /cache --create-home cachewall
COPY --from=build /opt/cachewall /opt/cachewall
ENV PATH=/opt/cachewall/bin:$PATH HOME=/cache USER=cachewall NUMBA_CACHE_DIR=/cache/numba \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["cachewall"]
CMD ["backend", "--host", "0.0.0.0"]
