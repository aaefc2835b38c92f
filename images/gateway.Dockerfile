# From the repository's root: docker build -f images/gateway.Dockerfile -t REGISTRY/cachewall:0.2.0 .
FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/cachewall
COPY . /source
# For the chart's audit CronJob, build another image with --build-arg EXTRAS=audit.
ARG EXTRAS=azure,bedrock,vertex,tokenizer
RUN /opt/cachewall/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[${EXTRAS}]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/cachewall /opt/cachewall
ENV PATH=/opt/cachewall/bin:$PATH
USER 10001:10001
WORKDIR /cachewall/config
EXPOSE 8080 8081
ENTRYPOINT ["cachewall"]
CMD ["serve"]
