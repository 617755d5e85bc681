"""The parts that tiled kernels are built from: a schedule, sources, a pipeline, a multiplier and a sink."""
