# From the repository's root: docker build -f deploy/Dockerfile --target web (or worker) .
FROM python:3.11-slim-bookworm AS base
ENV ROLLYARD_HOME=/var/lib/rollyard PIP_NO_CACHE_DIR=1
RUN useradd --create-home rollyard && install -d -o rollyard -m 700 "$ROLLYARD_HOME"
WORKDIR /opt/rollyard
COPY requirements-web.txt requirements.txt requirements-cuda.txt ./
ENTRYPOINT ["rollyard"]

FROM base AS web
RUN pip install -r requirements-web.txt
COPY . .
RUN pip install --no-deps .
USER rollyard
EXPOSE 8000
CMD ["web", "--host", "0.0.0.0"]

FROM base AS worker
# NVIDIA's container toolkit brings the driver's EGL library only with `graphics`, and not always its vendor file.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility
# The simulators' pins hold OpenCV, which loads GLib, and evdev, which pip has to compile.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        gcc git libc6-dev libegl1 libgl1 libgl1-mesa-dri libglib2.0-0 libosmesa6 \
    && rm -rf /var/lib/apt/lists/* \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
        > /usr/share/glvnd/egl_vendor.d/10_nvidia.json
RUN pip install -r requirements-cuda.txt
COPY . .
RUN pip install --no-deps .
USER rollyard
CMD ["worker"]
