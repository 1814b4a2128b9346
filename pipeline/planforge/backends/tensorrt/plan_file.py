"""Writing a plan without a second copy of it in memory."""

from pathlib import Path
from typing import Any

from planforge.backends.tensorrt.library import Library


def compile_into(file: Path, library: Library, builder: Any, network: Any, config: Any) -> None:
    try:
        with file.open("wb") as stream:
            if hasattr(builder, "build_serialized_network_to_stream"):
                writer = _stream_writer(library.trt, stream)
                done = builder.build_serialized_network_to_stream(network, config, writer)
                if writer.error:
                    raise writer.error
            else:
                plan = builder.build_serialized_network(network, config)
                done = plan is not None and stream.write(plan)
        if not done:
            raise library.refusal("could not build the engine")
    except BaseException:
        file.unlink(missing_ok=True)
        raise


def _stream_writer(trt: Any, stream: Any) -> Any:
    class Writer(trt.IStreamWriter):  # type: ignore[misc]
        error: OSError | None = None  # the bindings would swallow it, and blame the route

        def write(self, data: bytes) -> int:
            try:
                return int(stream.write(data))
            except OSError as error:
                self.error = error
                return 0

    return Writer()
