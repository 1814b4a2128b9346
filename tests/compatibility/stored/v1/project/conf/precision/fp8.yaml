name: fp8
