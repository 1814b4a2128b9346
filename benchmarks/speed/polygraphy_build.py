"""In the Python that has TensorRT 8.6 or 10: polygraphy_build.py MODEL PLAN SHAPES_JSON [int8]"""

import json
import sys
from pathlib import Path

import tensorrt as trt
from polygraphy.backend.trt import (
    CreateConfig,
    PostprocessConfig,
    Profile,
    engine_bytes_from_network,
    network_from_onnx_path,
)


def share_profiles(
    builder: trt.Builder, network: trt.INetworkDefinition, config: trt.IBuilderConfig
) -> None:
    """Each shape's CUDA graph has its own context. Without this, 8.6 crashes on the second."""
    if trt.__version__.startswith("8."):
        config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)


if __name__ == "__main__":
    model, plan, shapes, *flags = sys.argv[1:]
    profile = Profile()
    for name, sizes in json.loads(shapes).items():
        profile.add(name, sizes["min"], sizes["opt"], sizes["max"])
    # The library sources are unused by default from 8.6 on, and gone from 10 on.
    sources = [trt.TacticSource.EDGE_MASK_CONVOLUTIONS, trt.TacticSource.JIT_CONVOLUTIONS]
    config = CreateConfig(
        fp16=True, int8="int8" in flags, tf32=True, profiles=[profile], tactic_sources=sources
    )
    config = PostprocessConfig(config, share_profiles)
    Path(plan).write_bytes(bytes(engine_bytes_from_network(network_from_onnx_path(model), config)))
