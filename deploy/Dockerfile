# From the repository's root: docker build -f deploy/Dockerfile -t anteroom:0.1.0 .
# This file has not been built: the project's tests run no container engine.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends cmake
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package anteroom

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/anteroom /usr/local/bin/anteroom
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/anteroom"]
