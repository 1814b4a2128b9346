# Split by content into calibration, selection and acceptance sets.
path: "data.npz"
