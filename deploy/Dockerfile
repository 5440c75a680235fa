# From the repository's root: docker build -f deploy/Dockerfile -t anteroom:0.1.0 .
# `make image` builds the last stage alone, from a binary that was built on the host.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends cmake
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package anteroom && deploy/image-root target/release/anteroom /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/anteroom"]
