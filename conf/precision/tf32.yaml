name: tf32
