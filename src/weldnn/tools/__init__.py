"""What the commands compute: inputs, labels, checks, benchmarks and profiles. `cli/` only presents it."""
