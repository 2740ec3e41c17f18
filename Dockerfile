ARG GO_IMAGE=golang:1.26
ARG BASE_IMAGE=debian:bookworm-slim

# Go cross-compiles, so this stage needs no emulation.
FROM --platform=$BUILDPLATFORM $GO_IMAGE AS build
WORKDIR /src
COPY go.mod go.sum ./
COPY cmd cmd
COPY internal internal
COPY pkg pkg
ARG TARGETARCH
ARG GOFLAGS=-trimpath
ARG VERSION=devel
RUN CGO_ENABLED=0 GOOS=linux GOARCH=$TARGETARCH go build -tags grpcnotrace -o /berth \
    -ldflags="-s -w -X github.com/berth-csi/berth/internal/version.stamp=$VERSION" ./cmd/berth

FROM $BASE_IMAGE
# Set this to nothing for a base image that has these already.
ARG PACKAGES="ca-certificates e2fsprogs mount util-linux xfsprogs"
RUN if [ -n "$PACKAGES" ]; then \
        apt-get update && \
        apt-get install -y --no-install-recommends $PACKAGES && \
        rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=build /berth /usr/local/bin/berth
LABEL org.opencontainers.image.title=Berth org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["/usr/local/bin/berth"]
