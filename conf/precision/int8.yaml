name: int8
