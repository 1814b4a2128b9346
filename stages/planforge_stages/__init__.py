"""The stages that dvc.yaml runs: a slice in, library calls, files out."""
