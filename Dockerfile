# docker build --target cpu -t brim .
# docker build --target cuda -t brim:cuda .
# The BRIM_ variables below win over a config file. tini lets a signal end brim while it is still loading.

FROM rust:1-bookworm AS cpu-build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin brim

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda-build
COPY --from=rust:1-bookworm /usr/local/cargo /usr/local/cargo
COPY --from=rust:1-bookworm /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin brim --features cuda

FROM nvidia/cuda:13.0.1-runtime-ubuntu24.04 AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates tini \
    && rm -r /var/lib/apt/lists/* && install -d -o 10001 /data
COPY --from=cuda-build /source/target/release/brim /usr/local/bin/
USER 10001
# The ledger and the downloaded models go here.
WORKDIR /data
VOLUME /data
ENV HF_HOME=/data/huggingface BRIM_HTTP=0.0.0.0:8000 BRIM_GRPC=0.0.0.0:50051 BRIM_LOG_FORMAT=json
ENV BRIM_DEVICE=cuda
EXPOSE 8000 50051
ENTRYPOINT ["tini", "--", "brim"]
CMD ["serve", "--engine-process=child"]

FROM debian:bookworm-slim AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates tini \
    && rm -r /var/lib/apt/lists/* && install -d -o 10001 /data
COPY --from=cpu-build /source/target/release/brim /usr/local/bin/
USER 10001
WORKDIR /data
VOLUME /data
ENV HF_HOME=/data/huggingface BRIM_HTTP=0.0.0.0:8000 BRIM_GRPC=0.0.0.0:50051 BRIM_LOG_FORMAT=json
EXPOSE 8000 50051
ENTRYPOINT ["tini", "--", "brim"]
CMD ["serve", "--engine-process=child"]
