# The image that Codabench's worker runs a bundle's programs in. From the top of the repository:
#   docker build --platform linux/amd64 -f worker/Dockerfile -t YOU/mumu-worker:1.0 .
# If your rules name another image-text model, put them in worker/ and add:
#   --build-arg SETUP_OPTIONS="--rules /source/worker/rules.yaml"
# Codabench's workers are x86-64, and cannot run an image that was built for an ARM laptop.
FROM --platform=linux/amd64 python:3.11-slim-bookworm

ARG EXTRAS=clip,baseline,onnx
ARG SETUP_OPTIONS=""

# The source is mounted, not copied, so that nothing of the checkout stays in a layer.
# Java's packages expect the manual's folder, which the slim image lacks.
RUN --mount=type=bind,target=/source \
    mkdir -p /usr/share/man/man1 \
    && PIP_NO_CACHE_DIR=1 sh /source/worker/setup.sh /opt/mumu /source $SETUP_OPTIONS \
    && rm -rf /var/lib/apt/lists/* /root/.m2

ENV PATH=/opt/mumu/venv/bin:$PATH \
    MUMU_CACHE=/opt/mumu/cache \
    HF_HOME=/opt/mumu/huggingface \
    HF_HUB_OFFLINE=1 \
    LANG=C.UTF-8
WORKDIR /app/program
