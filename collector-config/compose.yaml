# The laptop Collector and Jaeger:
#
#     docker compose up
#
# Each program listens on its container's own address, and Docker publishes that on this machine's loopback only.
name: bagtag

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config, /etc/laptop.yaml]
    volumes: [./laptop.yaml:/etc/laptop.yaml:ro]
    environment:
      COLLECTOR_HOST: collector
      JAEGER_HOST: jaeger
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config, /etc/jaeger.yaml]
    volumes: [./jaeger.yaml:/etc/jaeger.yaml:ro]
    environment:
      JAEGER_HOST: jaeger
    ports:
      - 127.0.0.1:16686:16686
