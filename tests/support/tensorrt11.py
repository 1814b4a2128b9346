"""TensorRT 11.1's build routes, which cannot be installed here, laid over the real TensorRT-RTX.

As documented for 11.1: the setter never raises, an unknown name fails the build with a logged
error, and an illegal value builds as if it were the default.
"""

import json

DATABASE = json.dumps(
    {
        "tuner_version": "0.0.0",
        "tuner_options": [
            {"option": name, "allowed_values": f"{name}={allowed}", "default_value": default}
            for name, allowed, default in (
                ("-fold", "[on|off]", "on"),
                ("-tile:size", "[s|m|l]", "m"),
                ("-depth", "int", "4"),
                ("-lanes", "[2|4|...]", "2"),
            )
        ],
    }
)


def add_build_routes(monkeypatch, library, keeps_route=True):
    """Returns a list that gets the route of each build that reaches the compiler."""
    trt, held, built = library.trt, {}, []
    names = {entry["option"] for entry in json.loads(DATABASE)["tuner_options"]}
    real_build = trt.Builder.build_serialized_network_to_stream

    def build(builder, network, config, writer):
        route = held.pop(id(config), "")
        if any(token.partition("=")[0] not in names for token in route.split()):
            library.logger.log(trt.ILogger.ERROR, "invalid build route")
            return False
        built.append(route)
        return real_build(builder, network, config, writer)

    route = property(
        lambda config: held.get(id(config), ""),
        lambda config, text: held.update({id(config): text} if keeps_route else {}),
    )
    monkeypatch.setattr(trt.IBuilderConfig, "all_build_routes", DATABASE)
    monkeypatch.setattr(trt.IBuilderConfig, "build_route", route)
    monkeypatch.setattr(trt.Builder, "build_serialized_network_to_stream", build)
    return built
