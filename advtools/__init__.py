"""Shows how easily an object detector or person segmenter is fooled. The Python API is `advtools.stages`."""

import os

__version__ = "0.9.2"

# These libraries read their switches once, on import, so they are set before any can be imported.
os.environ.update(
    YOLO_AUTOINSTALL="false",
    YOLO_OFFLINE="true",
    YOLO_VERBOSE="false",
    ULTRALYTICS_SAFE_LOAD="true",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DISABLE_SAFETENSORS_CONVERSION="1",
    USE_HUB_KERNELS="0",
)
