# Each stage reads only its own slice of the config, which `compose` writes. The slice also holds
# the content ids of your files and the versions of the GPU, driver and runtime that it depends on.
stages:
  compose:
    cmd: planforge-stage compose
    always_changed: true
    outs:
      - build/_config
  export:
    foreach: ${exports}
    do:
      cmd: planforge-stage export ${key}
      deps:
        - build/_config/export/${key}.json
      outs:
        - build/_exports/${key}/model
  prepare:
    foreach: ${exports}
    do:
      cmd: planforge-stage prepare ${key}
      deps:
        - build/_config/prepare/${key}.json
        - build/_exports/${key}/model
      outs:
        - build/_exports/${key}/samples
  calibrate:
    foreach: ${targets}
    do:
      cmd: planforge-stage calibrate ${key}
      deps:
        - build/_config/calibrate/${key}.json
        - build/_exports/${item.export}/model
        - build/_exports/${item.export}/samples/calibration
      outs:
        - build/${key}/calibration
  tune:
    foreach: ${targets}
    do:
      cmd: planforge-stage tune ${key}
      deps:
        - build/_config/tune/${key}.json
        - build/_exports/${item.export}/model
        - build/_exports/${item.export}/samples/selection
        - build/${key}/calibration
      outs:
        - build/${key}/finalists
        - build/${key}/trials.jsonl
  validate:
    foreach: ${targets}
    do:
      cmd: planforge-stage validate ${key}
      deps:
        - build/_config/validate/${key}.json
        - build/_exports/${item.export}/model
        - build/_exports/${item.export}/samples/acceptance
        - build/${key}/calibration
        - build/${key}/finalists
      outs:
        - build/${key}/verdict.json
        - build/${key}/sample.bin
      metrics:
        - build/${key}/metrics.json
  serialize:
    foreach: ${targets}
    do:
      cmd: planforge-stage serialize ${key}
      deps:
        - build/_config/serialize/${key}.json
        - build/_exports/${item.export}/samples/selection/set.json
        - build/${key}/finalists
        - build/${key}/trials.jsonl
        - build/${key}/verdict.json
        - build/${key}/sample.bin
        - build/${key}/calibration
      outs:
        - releases/${key}
      plots:
        - build/${key}/plots/latency.json:
            {x: trial, y: best_latency_ms, title: Best latency so far}
        - build/${key}/plots/speedup.json:
            {x: trial, y: best_speedup, title: Speed-up over the default route}
        - build/${key}/plots/accuracy.json:
            {x: latency_ms, y: gate_value, template: scatter, title: Accuracy against latency}
