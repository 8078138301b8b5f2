# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t braid-agent:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --profile dist --locked --package braid-cli

FROM debian:bookworm-slim
COPY --from=build /src/target/dist/braid /usr/local/bin/braid
ENTRYPOINT ["braid", "agent"]
