"""The parts of a probe planner that need no knowledge of instructions."""
